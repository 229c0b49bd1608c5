"""Finds the port to a target of any kind: a template, a Hugging Face config, code, or a live model."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

from converter.api.factories import Factory, refuse_misspelt_factory
from converter.api.filling import Options, for_file, port_to
from converter.errors import ConfigError
from converter.frameworks import adapt, layouts
from converter.mapping.config import Config
from converter.mapping.match import Match
from converter.pretrained.configs import Pretrained, names_config, read_config
from converter.reader import Model

if TYPE_CHECKING:
    from converter.checkpoints import Checkpoint
    from converter.proof.live import LiveModel


class TargetPort(NamedTuple):
    """For a Hugging Face target, `config_text` describes the class that was filled."""

    match: Match
    config_text: str = ""


class Like:
    """What `like=` names. `files` are those that it is read from, and that no output may replace."""

    def __init__(self, like: object, options: Options, to_folder: bool = False) -> None:
        self._like, self._options, self._to_folder = like, options, to_folder
        self._factory = Factory.named_by(like)
        self._template: Checkpoint | None = None
        self.pretrained: Pretrained | None = None
        self.files = [os.fspath(options.inputs)] if isinstance(options.inputs, str | os.PathLike) else []
        if self._factory:
            self.files += filter(None, [self._factory.source()])
        elif isinstance(like, str | os.PathLike) and names_config(like, to_folder):
            self.pretrained = read_config(os.fspath(like))
            self.files.append(self.pretrained.path)
        elif isinstance(like, str | os.PathLike):
            from converter.checkpoints import is_checkpoint_path, open_checkpoint

            if isinstance(like, str) and not is_checkpoint_path(like):
                refuse_misspelt_factory(like)
            if options.inputs is not None or options.shapes or options.outputs:
                raise ConfigError(
                    f"{os.fspath(like)}: a template cannot be run, so --inputs, --shape and --outputs "
                    "do not apply; name your model's code instead, as in --like my_model.py:build"
                )
            self._template = open_checkpoint(like)
            self.files += self._template.files

    def find(
        self, models: Sequence[Model], config: Config, output: str | None, layout: str | None
    ) -> TargetPort:
        """Keyed as the target's loader wants it in `output`. `layout` is the one that the user insists on."""
        if self._template:
            return TargetPort(self._by_template(self._template, models, config))
        if self.pretrained:
            from converter.api.pretrained import port_pretrained

            _check_layout(self.pretrained.label, self.pretrained.layout, config, layout)
            return TargetPort(
                *port_pretrained(self.pretrained, models, config, self._options, self._to_folder)
            )
        with self.opened(models, config, layout) as (live, options):
            found = port_to(live, models, config, options)
            return TargetPort(for_file(found, live, config, live.file_keys(output)))

    @property
    def is_template(self) -> bool:
        return self._template is not None

    @contextmanager
    def opened(
        self, models: Sequence[Model], config: Config, layout: str | None
    ) -> Iterator[tuple[LiveModel, Options]]:
        """A target that is no template, as a live model; and the options with which it is filled."""
        if not self.pretrained:
            with self._live() as live:
                _check_layout(live.label, live.layout.name, config, layout)
                yield live, self._options
            return
        from converter.api.pretrained import first_fit
        from converter.pretrained.building import Builder

        _check_layout(self.pretrained.label, self.pretrained.layout, config, layout)
        builder = Builder(self.pretrained, models)
        with builder.opened():
            live, _ = first_fit(builder, self.pretrained.classes, models, config, self._options)
            yield live, self._options._replace(leaves_gaps=True)

    def _by_template(self, template: Checkpoint, models: Sequence[Model], config: Config) -> Match:
        from converter.api.template import describe_template, in_loading_order
        from converter.mapping.templates import match_template

        if len(models) > 1:
            raise ConfigError(
                f"{template.label}: a template cannot be run, so it takes one ONNX file; "
                "for several, name your model's code or its config.json with --like"
            )
        known = layouts()
        target = describe_template(template, known.values())
        found = match_template(models[0], target, config, known, self._options.patterns)
        found = in_loading_order(found, template, known[found.layout])
        if self._options.calibrate is None:
            return found
        from converter.api.calibrating import calibrated_match
        from converter.refitting.samples import Samples

        return calibrated_match(models[0], found, Samples(self._options.calibrate, models))

    @contextmanager
    def _live(self) -> Iterator[LiveModel]:
        with self._factory.built() if self._factory else nullcontext(self._like) as built:
            yield adapt(built)


def _check_layout(label: str, own: str, config: Config, insisted: str | None) -> None:
    if insisted and config.layout != own:
        raise ConfigError(f"{label} has the {own} layout, not {insisted}; leave out --layout")

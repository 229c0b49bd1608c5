"""Builds the installed library's classes that a config describes."""

from __future__ import annotations

import copy
import importlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from converter.errors import ConfigError, MissingExtraError, WeightportError
from converter.pretrained.configs import Pretrained
from converter.proof.failures import cause_of
from converter.reader import Model

# A file may be one small tower of its model, with eight weights packed in an element.
_MOST_TIMES_LARGER = 64
_ALWAYS_ALLOWED = 1 << 30
_HEADS_OUTPUT = re.compile(r"logits|scores|pred|_embeds")
_OWN_CODE = "upgrade it; or build the model in a function of your own, and use --like file.py:function"


class Builder:
    """Use it within `opened`."""

    def __init__(self, config: Pretrained, files: Sequence[Model]) -> None:
        self._config, self._files = config, files
        size = sum(tensor.size for file in files for tensor in file.weights.values())
        self._most_elements = _ALWAYS_ALLOWED + _MOST_TIMES_LARGER * size
        try:
            importlib.import_module("torch")
            self._library = importlib.import_module(config.library)
        except ImportError as error:
            raise MissingExtraError(
                f"{config.label} needs {config.library}: pip install {config.library} torch ({error})"
            ) from error

    @contextmanager
    def opened(self) -> Iterator[None]:
        from converter.pretrained.guards import sealed

        with sealed(self._config.library):
            yield

    def choices(self) -> list[tuple[Any, Any]]:
        """Each class with its settings. The smallest comes first, unless an output is named as a head's."""
        with self._explained("the config"):
            if self._config.library == "diffusers":
                return [(cls, self._config.settings) for cls in self._diffusers_classes()]
            return self._transformers_choices()

    def build(self, cls: Any, settings: Any) -> Any:
        """In float32, whatever the original's type."""
        from converter.pretrained.guards import quick_initialisation

        with self._explained(cls.__name__), quick_initialisation(self._most_elements):
            make = cls.from_config if self._config.library == "diffusers" else cls._from_config
            return make(copy.deepcopy(settings)).float().eval()

    def _diffusers_classes(self) -> list[Any]:
        if classes := self._named_classes(self._library.ModelMixin):
            return classes
        raise self._unknown(f"model class {self._config.classes[0]!r}")

    def _transformers_choices(self) -> list[tuple[Any, Any]]:
        library, kind = self._library, self._config.settings["model_type"]
        if kind not in library.CONFIG_MAPPING:
            raise self._unknown(f"model type {kind!r}")
        settings = library.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(self._config.settings))
        named = [cls for cls in self._named_classes(library.PreTrainedModel) if _takes(cls, settings)]
        base = _mapped(library.MODEL_MAPPING, settings)
        if not named:
            # Without `architectures`, the likeliest head is the one that generates.
            heads = (library.MODEL_FOR_CAUSAL_LM_MAPPING, library.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING)
            named = _mapped(heads[bool(getattr(settings, "is_encoder_decoder", False))], settings)
        if not (named or base):
            raise self._unknown(f"class for the model type {kind!r}")
        has_head = any(_HEADS_OUTPUT.search(value.name) for file in self._files for value in file.outputs)
        choices = [(cls, settings) for cls in dict.fromkeys(named + base if has_head else base + named)]
        encoders = [each for each in self._encoders(*choices[0]) if each[0] not in named + base]
        return choices + encoders if has_head else encoders + choices

    def _encoders(self, cls: Any, settings: Any) -> list[tuple[Any, Any]]:
        if len(self._files) > 1 or not getattr(settings, "is_encoder_decoder", False):
            return []
        if own := _mapped(self._library.MODEL_FOR_TEXT_ENCODING_MAPPING, settings):
            return [(own[0], settings)]
        import torch

        with torch.device("meta"), suppress(AttributeError):
            encoder = self.build(cls, settings).get_encoder()
            if isinstance(encoder, self._library.PreTrainedModel):
                return [(type(encoder), encoder.config)]
        return []

    def _named_classes(self, base: type) -> list[Any]:
        # Any other name could be that of a module, which asking for would import.
        names = (name for name in self._config.classes if re.fullmatch(r"[A-Z]\w*", name))
        found = (getattr(self._library, name, None) for name in names)
        return [cls for cls in found if isinstance(cls, type) and issubclass(cls, base)]

    def _unknown(self, what: str) -> ConfigError:
        library = f"{self._config.library} {self._library.__version__}"
        return ConfigError(f"{library} has no {what}, and a config's own code is never run; {_OWN_CODE}")

    @contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A library fails on bad settings in any way.
            cause = (
                str(error)
                if isinstance(error, WeightportError)
                else f"{type(error).__name__}: {cause_of(error)}"
            )
            raise ConfigError(f"{self._config.label}: {what} cannot be built: {cause}") from error


def _mapped(mapping: Any, settings: Any) -> list[Any]:
    found = mapping.get(type(settings), ())
    return list(found) if isinstance(found, tuple | list) else [found]


def _takes(cls: Any, settings: Any) -> bool:
    return isinstance(cls.config_class, type) and isinstance(settings, cls.config_class)

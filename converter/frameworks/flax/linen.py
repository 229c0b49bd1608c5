"""A Flax linen module. It holds no weights, so its variables live here."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from flax import linen
from flax.traverse_util import flatten_dict, unflatten_dict

from converter.errors import ConfigError
from converter.frameworks.flax.arrays import JaxModel
from converter.frameworks.flax.convs import conv_attributes
from converter.frameworks.flax.layout import FlaxLinen
from converter.layers.layer import CONVS, RECURRENT
from converter.mapping.target import Module
from converter.proof.calling import Watcher, bind, inference_keywords, joined
from converter.proof.failures import run_error
from converter.proof.survey import Survey, kind_of
from converter.tensor import Array, Shape

_KINDS = {
    "conv": linen.Conv,
    "conv_transpose": linen.ConvTranspose,
    "linear": (linen.Dense, linen.DenseGeneral),
    "batch_norm": linen.BatchNorm,
    "layer_norm": linen.LayerNorm,
    "instance_norm": linen.InstanceNorm,
    "group_norm": linen.GroupNorm,
    "rms_norm": linen.RMSNorm,
    "prelu": linen.PReLU,
    "embedding": linen.Embed,
    "lstm": (linen.LSTMCell, linen.OptimizedLSTMCell),
    "gru": linen.GRUCell,
    "rnn": linen.SimpleCell,
}
_TRAINED = ("params", "batch_stats")


class LinenModel(JaxModel):
    """A parameter's handle is its path, as a tuple that starts with its collection."""

    layout = FlaxLinen()
    holds_weights = False

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._variables: dict[tuple[str, ...], Any] = {}
        self._modules: dict[tuple[str, ...], Any] = {}
        self._built_for: list[Shape] | None = None

    @property
    def is_built(self) -> bool:
        return self._built_for is not None

    def key_for(self, name: str) -> str:
        return name.replace("/", ".")

    def signature(self) -> inspect.Signature:
        return inspect.signature(self.model.__call__)

    def call(self, tensors: Mapping[str, Any], state: Mapping[str, Any] | None = None) -> Any:
        """The arrays in `state` stand in for the parameters with those keys."""
        known = self.survey.parameters
        variables = self._variables | {known[key].handle: value for key, value in (state or {}).items()}
        args, kwargs = self._arguments(tensors)
        changing = [name for name in dict.fromkeys(steps[0] for steps in variables) if name != "params"]
        rngs = {"params": jax.random.key(0)} if self._is_noisy else None
        return self.model.apply(unflatten_dict(variables), *args, rngs=rngs, mutable=changing, **kwargs)[0]

    def _arguments(self, tensors: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = bind(self.signature(), tensors)
        return args, inference_keywords(self.signature()) | kwargs

    def _build(self, inputs: Mapping[str, Array]) -> None:
        """Variables that fit the new inputs too keep their values."""
        shapes = [array.shape for array in inputs.values()]
        if shapes == self._built_for:
            return

        def note(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            if context.module.scope is not None:
                self._modules.setdefault(context.module.path, context.module)
            return method(*args, **kwargs)

        try:
            args, kwargs = self._arguments(self.to_tensors(inputs))
            with linen.intercept_methods(note):
                tree = linen.meta.unbox(self.model.init(jax.random.key(0), *args, **kwargs))
        except Exception as error:  # The user's code may raise anything.
            raise run_error(self.label, inputs, error) from error
        made = {steps: value for steps, value in flatten_dict(tree).items() if self.is_array(value)}
        self._built_for = shapes
        if _shapes(made) != _shapes(self._variables):
            # Initialisers may give several variables one array, which would look like a tie.
            self._variables = {steps: value.copy() for steps, value in made.items()}
            vars(self).pop("survey", None)

    def _survey(self) -> Survey:
        if not self.is_built:
            raise ConfigError(f"{self.label} is a Flax linen module, which has no variables until it is run")
        survey = Survey()
        for steps, value in self._variables.items():
            outwards_in = [steps[1:end] for end in range(1, len(steps)) if steps[1:end] in self._modules]
            cells = (path for path in outwards_in if kind_of(self._modules[path], _KINDS) in RECURRENT)
            owner = next(cells, outwards_in[-1])
            kernel = self._variables.get(("params", *owner, "kernel"))
            survey.add_module(joined(*owner), self._modules[owner], lambda m: _describe(m, kernel))  # noqa: B023
            survey.add(joined(*steps), value, steps, steps[0] not in _TRAINED, joined(*steps[1:]))
        return survey

    def _read(self, handle: Any) -> Any:
        return self._variables[handle]

    def _write(self, handles: Sequence[Any], values: Iterable[Any]) -> None:
        self._variables.update(zip(handles, values))

    def _watching(self, watch: Watcher) -> AbstractContextManager[Any]:
        def watched(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            is_call = context.method_name == "__call__" and context.module.scope is not None
            path = joined(*context.module.path) if is_call else None
            finish = watch(path, (args, kwargs)) if path is not None and path in self.survey.objects else None
            result = method(*args, **kwargs)
            if finish:
                finish(result)
            return result

        watching: AbstractContextManager[Any] = linen.intercept_methods(watched)
        return watching


def _shapes(variables: Mapping[tuple[str, ...], Any]) -> dict[tuple[str, ...], Shape]:
    return {steps: value.shape for steps, value in variables.items()}


def _describe(module: Any, kernel: Any) -> Module:
    kind = kind_of(module, _KINDS)
    if kind in CONVS and kernel is not None:
        variant = "transpose_kernel" if getattr(module, "transpose_kernel", False) else None
        return Module(kind, conv_attributes(module, kernel.shape[:-2], kind == "conv_transpose"), variant)
    if kind == "group_norm":
        return Module(kind, {"epsilon": module.epsilon, "groups": module.num_groups})
    if kind and kind.endswith("_norm"):
        return Module(kind, {"epsilon": module.epsilon})
    return Module(kind, {"linear_before_reset": 1} if kind == "gru" else {})

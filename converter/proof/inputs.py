"""Makes up inputs for an ONNX model, and arranges them for the user's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import count, islice, product
from typing import Any

import numpy as np

from converter.graph.feature_maps import looks_channels_last
from converter.proof.calling import required_inputs
from converter.proof.feed import RANGES, Feed, Recipe
from converter.proof.footprint import affordable
from converter.proof.given import Trial, check_trial, given_arrays, known_shapes, typed
from converter.proof.live import LiveModel
from converter.proof.reference import Reference
from converter.proof.roles import InputRole
from converter.proof.sizes import Sizes, declared_by_port, is_small, past_length, shapes_for, sizes_to_try
from converter.reader import ValueInfo
from converter.tensor import Array, Shape

__all__ = ["Feed", "Trial", "branch_feeds", "candidate_feeds", "fresh_feed", "rescaled_feeds"]

_MOST_CANDIDATES = 48
# The first rows of a vocabulary tend to be padding and the like, which models treat specially.
_SPECIAL_TOKENS = 4
_SMALLEST_VOCABULARY = 32
_BRANCH_SEEDS = 3


def candidate_feeds(reference: Reference, live: LiveModel, trial: Trial) -> Iterator[Feed]:
    """The likeliest first. Feeds that differ only in `ported` follow one another, and share `onnx`."""
    check_trial(reference.model, trial)
    return islice(_candidates(reference, live, trial), _MOST_CANDIDATES)


def fresh_feed(reference: Reference, trial: Trial, feed: Feed, round: int) -> Feed:
    """The same shapes and arrangement, with new values where they were made up."""
    return _made(reference, trial, feed.shapes, feed.recipe, round + 1)


def rescaled_feeds(reference: Reference, trial: Trial, feed: Feed) -> Iterator[Feed]:
    """The same, in other ranges of values: for a graph that gives NaN on this one, or is unstable."""
    for other in RANGES:
        made = _made(reference, trial, feed.shapes, feed.recipe._replace(range=other))
        if other != feed.recipe.range and _depends_on_range(reference, trial):
            yield made


def branch_feeds(reference: Reference, trial: Trial, feed: Feed) -> Iterator[Feed]:
    """Feeds that are likely to take other branches, or to choose other experts. Not all need be valid."""
    given = given_arrays(reference.model, trial)
    known, recipe = known_shapes(reference.model, trial, given), feed.recipe
    halved = {
        name: shape if name in known else _resized(value, shape, 0.5)
        for value, (name, shape) in zip(reference.model.inputs, feed.shapes.items())
    }
    for name, role in reference.roles.items():
        if role.kind == "setting" and name not in given and feed.onnx[name].size:
            for other in _other_settings(role, feed.onnx[name]):
                changed = recipe._replace(settings={**recipe.settings, name: other})
                yield _made(reference, trial, feed.shapes, changed)
                if halved != feed.shapes and role.compared:
                    yield _made(reference, trial, halved, changed)
    caches = {name for name, role in reference.roles.items() if role.kind == "cache"}
    if caches - {*known} and not past_length(reference, feed.shapes):
        shapes = shapes_for(reference, known, Sizes(past=4, later_length=1))
        yield _made(reference, trial, shapes, recipe._replace(omitted=recipe.omitted - caches))
    longer = {
        name: shape if name in known else _resized(value, shape, 4)
        for value, (name, shape) in zip(reference.model.inputs, feed.shapes.items())
    }
    sizes = [longer, feed.shapes] if longer != feed.shapes and is_small(reference, longer) else [feed.shapes]
    if len(given) < len(feed.onnx):
        for seed, shapes in product(range(_BRANCH_SEEDS), sizes):
            yield _made(reference, trial, shapes, recipe, 1000 + seed)


def _candidates(reference: Reference, live: LiveModel, trial: Trial) -> Iterator[Feed]:
    known = known_shapes(reference.model, trial, given_arrays(reference.model, trial))
    stated = {} if known else declared_by_port(reference, live.declared_shapes())
    choices = [(known, sizes) for sizes in sizes_to_try(reference)]
    seen: list[dict[str, Shape]] = []
    for fixed, sizes in ([(stated, Sizes())] if stated else []) + choices:
        shapes = shapes_for(reference, fixed, sizes)
        if shapes in seen or (seen and not is_small(reference, shapes)):
            continue
        # Other ranges rarely help, so only the likeliest sizes get one.
        ranges = RANGES[: 2 if not seen and _depends_on_range(reference, trial) else 1]
        seen.append(shapes)
        for name in ranges:
            made = _made(reference, trial, shapes, Recipe(range=name))
            for omitted, moves in product(
                _omissions(reference, live, trial, made), _moves(reference, live, shapes)
            ):
                yield _arranged(made.onnx, Recipe(moves, omitted, range=name), made.is_noisy)


def _depends_on_range(reference: Reference, trial: Trial) -> bool:
    given = given_arrays(reference.model, trial)
    return any(
        value.name not in given and reference.roles[value.name].kind == "data" and value.dtype.is_float
        for value in reference.model.inputs
        if value.dtype
    )


def _made(
    reference: Reference, trial: Trial, shapes: Mapping[str, Shape], recipe: Recipe, round: int = 0
) -> Feed:
    model, given = reference.model, given_arrays(reference.model, trial)
    random = np.random.default_rng([trial.seed, round])

    def array(value: ValueInfo) -> Array:
        if value.name in given:
            return given[value.name]
        return typed(model, value, _values(reference, value, shapes, recipe, random))

    draws = ({value.name: array(value) for value in model.inputs} for _ in count())
    data = (name for name, role in reference.roles.items() if role.kind in ("data", "index"))
    return _arranged(affordable(reference, draws, set(data) - set(given)), recipe, reference.is_noisy)


def _arranged(arrays: dict[str, Array], recipe: Recipe, is_noisy: bool) -> Feed:
    ported = {
        name: np.moveaxis(array, *recipe.moves[name]) if name in recipe.moves else array
        for name, array in arrays.items()
        if name not in recipe.omitted
    }
    return Feed(arrays, ported, recipe, is_noisy)


def _values(
    reference: Reference,
    value: ValueInfo,
    shapes: Mapping[str, Shape],
    recipe: Recipe,
    random: np.random.Generator,
) -> Any:
    role, shape = reference.roles[value.name], shapes[value.name]
    if role.rows and role.kind == "index":
        return _indices(role.rows, role.compared, shape, random)
    if role.kind == "mask":
        # Nothing is masked: ports legitimately differ in what they leave at masked positions.
        return np.full(shape, "pad" not in value.name.lower() or value.dtype != "bool")
    if role.kind == "position":
        return np.broadcast_to(np.arange(shape[-1]) + past_length(reference, shapes), shape)
    if role.kind == "switch":
        return np.full(shape, past_length(reference, shapes) > 0)
    if role.kind == "length":
        return np.full(shape, _sequence_length(reference, shapes))
    if role.kind == "setting":
        return np.full(shape, recipe.settings.get(value.name, (*role.compared, 1)[0]))
    if value.dtype and value.dtype.is_integer:
        # Data must vary, or a port that ignores it would pass. Zeros and ones are valid nearly everywhere.
        return random.integers(256 if value.dtype == "uint8" else 2, size=shape)
    if len(shape) < 2 and np.prod(shape) <= 4:
        return random.uniform(0.5, 1.5, shape)  # A speed, a temperature or a time.
    if role.kind == "data" and (role.is_positive or recipe.range in ("unit", "pixels")):
        return (1 - random.random(shape, np.float32)) * (255 if recipe.range == "pixels" else 1)
    return random.standard_normal(shape, np.float32) * (0.1 if recipe.range == "quiet" else 1)


def _indices(rows: int, compared: tuple[int, ...], shape: Shape, random: np.random.Generator) -> Array:
    """As many different ones as there is room for."""
    size = int(np.prod(shape))
    first = _SPECIAL_TOKENS if rows >= _SMALLEST_VOCABULARY else 0
    drawn = first + random.choice(rows - first, min(rows - first, size + len(compared)), replace=False)
    plain = drawn[~np.isin(drawn, compared)] if first else drawn
    return random.permutation(np.resize(plain if plain.size else drawn, size)).reshape(shape)


def _sequence_length(reference: Reference, shapes: Mapping[str, Shape]) -> int:
    """The first open size of a sequence, or else its second axis."""
    for value in reference.model.inputs:
        shape = shapes[value.name]
        if len(shape) > 1 and reference.roles[value.name].kind in ("data", "index"):
            dims = (value.shape or ())[1:]
            return next((size for dim, size in zip(dims, shape[1:]) if dim != size), shape[1])
    return 1


def _other_settings(role: InputRole, current: Array) -> list[int]:
    now = int(current.flat[0])
    if current.dtype == bool:
        return [not now]
    return [number for number in dict.fromkeys([*role.compared, now // 2, now + 1]) if number != now]


def _resized(value: ValueInfo, shape: Shape, factor: float) -> Shape:
    """With each open size scaled, but for those of 1, which are batches."""
    dims = value.shape or shape
    return tuple(size if dim == size or size < 2 else int(size * factor) for dim, size in zip(dims, shape))


def _moves(
    reference: Reference, live: LiveModel, shapes: Mapping[str, Shape]
) -> list[dict[str, tuple[int, int]]]:
    """The ways in which a port may want its channels, the likeliest first."""
    moves, is_expected, channels_last = {}, False, live.takes_channels_last()
    for name, shape in shapes.items():
        role = reference.roles[name]
        if len(shape) < 3 or role.kind not in ("data", "state"):
            continue
        if role.channel_axis == 1:
            moves[name], is_expected = (1, -1), is_expected or channels_last
        elif role.channel_axis == -1:
            moves[name] = (-1, 1)
        elif len(shape) > 3 and channels_last and not looks_channels_last(shape):
            moves[name], is_expected = (1, -1), True
    return [{}] if not moves else [moves, {}] if is_expected else [{}, moves]


def _omissions(reference: Reference, live: LiveModel, trial: Trial, feed: Feed) -> list[frozenset[str]]:
    """The inputs that a port may lack, since on these values they change nothing."""
    signature, given = live.signature(), given_arrays(reference.model, trial)
    unnamed = {name: role.kind for name, role in reference.roles.items() if name not in signature.parameters}
    has_past = past_length(reference, feed.shapes) > 0
    idle = {name for name, kind in unnamed.items() if kind == "switch" or (kind == "cache" and not has_past)}
    neutral = {name for name, kind in unnamed.items() if kind in ("mask", "position") and name not in given}
    choices = dict.fromkeys(map(frozenset, (idle, set(), idle | neutral)))
    possible = [
        names for names in choices if len(feed.onnx) - len(names) >= max(required_inputs(signature), 1)
    ]
    return possible or [frozenset()]

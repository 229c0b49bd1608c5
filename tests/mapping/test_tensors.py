"""A config's `tensors`, and the arithmetic of its ops."""

import random
import time

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

import converter
from converter.tensor import DTYPES, quantised, steps
from tests.support.models import NUMERIC_TYPES, assert_identical, model_bytes, random_array

RNG = np.random.default_rng(0)
WEIGHTS = {
    "w": RNG.uniform(0.5, 2, (4, 6)).astype("float32"),
    "w_g": RNG.uniform(0.5, 2, (4, 1)).astype("float32"),
    "12": RNG.uniform(0.5, 2, (2, 3, 4)).astype("float32"),
    "codes": RNG.integers(0, 255, (4, 3), "uint8"),
}
MODEL = converter.load(model_bytes(WEIGHTS))


def planned(model=MODEL, **config):
    return converter.convert(model, config=config, dry_run=True).plan


def replayed(entries, folder, model=MODEL, **fields):
    match = converter.Match("pytorch", entries, dict.fromkeys(entries, "why\nnot: [\x1b"), **fields)
    (folder / "port.yaml").write_text(match.to_yaml(), encoding="utf-8")
    from_text = converter.convert(model, config=folder / "port.yaml", dry_run=True).plan.tensors
    assert_identical(converter.convert(model, config=match.config, dry_run=True).plan.tensors, from_text)
    return from_text


def stored(name):
    return steps.stored(MODEL.tensors[name])


def random_step(rng, entry, array, depth):
    """The same step on an entry and, by numpy, on its values. They stay positive and moderate."""
    axis = rng.randrange(array.ndim)
    length, kind = array.shape[axis], rng.randrange(12)
    if kind == 0:
        order = rng.sample(range(array.ndim), array.ndim)
        return steps.transpose(entry, order), array.transpose(order)
    if kind == 1:
        shape = rng.choice([[-1], [length, -1], [-1, 1, length]])
        return steps.reshape(entry, shape), array.reshape(shape)
    if kind == 2:
        return steps.flip(entry, [axis]), np.flip(array, axis)
    if kind == 3:
        part = slice(rng.randrange(length), None, rng.choice([1, 2, -1, -2]))
        return steps.slice_axis(entry, axis, part), array[(slice(None),) * axis + (part,)]
    if kind == 4:
        picked = [rng.randrange(-length, length) for _ in range(3)]
        picked += list(range(length))[:: rng.choice([1, 2, -1])]
        return steps.take(entry, axis, picked), array.take(picked, axis)
    if kind == 5 and array.ndim < 4:
        return steps.broadcast(entry, [2, *array.shape]), np.broadcast_to(array, [2, *array.shape])
    if kind == 6:
        other = steps.concat([steps.fill(1 / 3, array.shape), steps.flip(entry, [axis])], axis)
        joined = np.concatenate([array, np.full(array.shape, 1 / 3), np.flip(array, axis)], axis)
        return steps.concat([entry, other], axis), joined
    if kind == 7:
        name = rng.choice(["abs", "log1p", "reciprocal", "sign", "sqrt", "tanh"])
        return steps.function(entry, name), getattr(np, name)(array)
    if kind == 8:
        name, reduce = rng.choice([("norm", np.linalg.norm), ("sum", np.sum)])
        return steps.REDUCTIONS[name](entry, [axis]), reduce(array, axis=axis, keepdims=True)
    if kind == 9:
        return steps.cast(steps.cast(entry, DTYPES["float64"]), DTYPES["float32"]), array
    name = rng.choice(["add", "scale", "divide", "maximum", "minimum"])
    operand = value = rng.uniform(0.5, 2)
    if kind == 10 and depth:
        operand, value = random_chain(rng, depth - 1)
        operand, value = steps.total(steps.reshape(operand, [-1]), [0]), value.sum()
    elif kind == 11:
        value = np.array([rng.choice([1.5, rng.uniform(1, 2)]) for _ in range(array.shape[-1])], "float32")
        operand = steps.from_array(value)
    return steps.BINARY[name](entry, operand), getattr(np, name.replace("scale", "multiply"))(array, value)


def random_chain(rng, depth):
    name = rng.choice(["w", "w_g", "12"])
    entry, array = stored(name), WEIGHTS[name].astype("float64")
    for _ in range(rng.randrange(7)):
        entry, array = random_step(rng, entry, array, depth)
    return entry, array


def test_any_chain_of_steps_agrees_with_numpy_and_survives_a_config(tmp_path):
    chains = {f"t{seed}": random_chain(random.Random(seed), 2) for seed in range(400)}
    for entry, array in chains.values():
        np.testing.assert_allclose(entry.tensor.numpy(), array, rtol=1e-5)
    entries = {name: entry for name, (entry, _) in chains.items()}
    assert_identical(replayed(entries, tmp_path), {name: entry.tensor for name, entry in entries.items()})


@pytest.mark.parametrize("name", steps.FUNCTIONS)
def test_each_function_is_numpys(name):
    plan = planned(
        tensors={"x": {"from": "w", "ops": [{"subtract": 0.25}, {"power": 2}, {"scale": 0.3}, name]}}
    )
    expected = getattr(np, name)((WEIGHTS["w"].astype("float64") - 0.25) ** 2 * 0.3)
    assert_identical(plan.tensors["x"], expected.astype("float32"))


def test_given_values_of_every_type_keep_their_bits(tmp_path, rng):
    arrays = {name: random_array(rng, name, (3, 40)).repeat([1, 5] * 20, 1) for name in NUMERIC_TYPES}
    with np.errstate(invalid="ignore"):
        arrays = {name: np.where(x == x, x, np.ones_like(x)) for name, x in arrays.items()}
    arrays["odd"] = np.array([np.nan, np.inf, -np.inf, -0.0, 0.0, 7.038531e-26, *[-np.inf] * 9], "float32")
    arrays |= {"empty": np.zeros((0, 2), "int64"), "scalar": np.array(1e300)}
    assert_identical(replayed({n: steps.from_array(x) for n, x in arrays.items()}, tmp_path), arrays)


def test_quantisation_steps_survive_a_config(tmp_path):
    codes, scale = stored("codes"), steps.reshape(stored("w_g"), [4])
    scheme = quantised.Scheme(scale, steps.fill(3, [4], DTYPES["uint8"]), axis=0)
    entries = {
        "floats": quantised.dequantize(codes, scheme),
        "codes": quantised.quantize(stored("w"), scheme),
        "levels": quantised.decode(quantised.unpack(codes, 4, 5), [n / 7 for n in range(16)]),
    }
    found = replayed(entries, tmp_path)
    assert_identical(found, {name: entry.tensor for name, entry in entries.items()})
    assert_identical(found["floats"], (WEIGHTS["codes"].astype("float32") - 3) * WEIGHTS["w_g"])


def test_names_stay_text(tmp_path):
    names = ["null", "~", "<<", "no", "1e3", "a: b #c", "{x}", "*a", "regex:.", '"\\', "\x1b[2J\n\x85\u2028"]
    names += ["\U0001f600é\ufeff\U000e0001", " ", "x" * 3000, "é" * 900]
    weights = {name: np.full(2, at, "float32") for at, name in enumerate(names)}
    model = converter.load(model_bytes(weights))
    entries = {name: steps.stored(model.tensors[name]) for name in names}
    assert_identical(replayed(entries, tmp_path, model), weights)
    text = (tmp_path / "port.yaml").read_text(encoding="utf-8")
    assert list(yaml.safe_load(text)["tensors"]) == names
    assert text.replace("\n", "").isprintable()


def test_a_long_permutation_takes_few_words():
    order = np.arange(25088).reshape(512, 49).T.ravel()
    entry = steps.take(steps.fill(1, [25088]), 0, order)
    assert len(steps.as_data(entry)["ops"][0]["take"]["indices"]) == 49


def test_rules_dtype_and_shards_still_apply(tmp_path):
    config = {
        "layout": "pytorch",
        "tensors": {"a": "w", "b": {"from": "w", "ops": [{"cast": "float64"}]}, "c": {"fill": 2, "shape": 9}},
        "rules": [{"from": "a", "to": "first"}],
    }
    output = tmp_path / "m.safetensors"
    result = converter.convert(MODEL, output, config=config, dtype="float16", max_shard_size=50)
    half = WEIGHTS["w"].astype("float16")
    written = {name: array for path in result.files[:-1] for name, array in load_file(path).items()}
    assert_identical(written, {"first": half, "b": half, "c": np.full(9, 2, "float16")})
    assert set(result.plan.unwritten()) == {"w_g", "12", "codes"}


def test_a_rules_operand_may_use_its_captures():
    length = {"from": "{x}", "ops": [{"norm": [1]}]}
    rule = {"from": "{x}", "ops": [{"divide": length}, {"scale": {"from": "{x}_g"}}]}
    entry = planned(rules=[{"drop": ["w_g", "12", "codes"]}, rule]).entries["w"]
    w = WEIGHTS["w"]
    np.testing.assert_allclose(entry.tensor, w / np.linalg.norm(w, axis=1)[:, None] * WEIGHTS["w_g"], 1e-6)
    assert (entry.sources, entry.steps[-1]) == (("w", "w_g"), "multiply by 'w_g'")


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"w": np.ones((4, 5), "f4")}, r"port.yaml:5: 'x': 'w' \[4, 5\].*another model.*\[6, 4\].*\[5, 4\]"),
        ({"ww": WEIGHTS["w"]}, "port.yaml:5: 'x': the model has no tensor 'w'; did you mean 'ww'"),
        (WEIGHTS, "another model: this one has 4 weights where it expects 1"),
    ],
)
def test_a_written_config_refuses_another_model(weights, message, tmp_path):
    with pytest.raises(converter.ConfigError, match=message):
        replayed({"x": steps.transpose(stored("w"))}, tmp_path, model_bytes(weights), weight_count=1)


def test_a_config_does_not_spell_out_what_inference_never_reads(tmp_path):
    arrays = {"read": WEIGHTS["w"], "unread": WEIGHTS["w"], "ones": np.ones(3, "float32")}
    entries = {name: steps.from_array(array) for name, array in arrays.items()}
    found = replayed(entries, tmp_path, unread=frozenset(["unread", "ones"]))
    assert_identical(found, arrays | {"unread": np.zeros((4, 6), "float32")})


def nested(levels):
    return {"from": "w", "ops": [{"add": nested(levels - 1)}]} if levels else {"from": "w"}


def test_the_deepest_config_can_be_read():
    row = [{"add": 1}, {"cast": "float64"}, "transpose", {"cast": "float32"}] * 16
    plan = planned(tensors={"deep": nested(30), "long": {"from": "w", "ops": row}})
    np.testing.assert_allclose(plan.tensors["deep"], WEIGHTS["w"] * 31, 1e-6)
    np.testing.assert_allclose(plan.tensors["long"], WEIGHTS["w"] + 16, 1e-6)


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ("{ops: [log]}", "exactly one of `from`, `fill` and `values`"),
        ("{fill: 1}", "needs a shape"),
        ("{fill: 1, shape: [-1]}", "not a shape"),
        ("{fill: 1, shape: [99999, 99999]}", "past its limit"),
        ("{fill: 1e9, shape: [1], dtype: float16}", "float16 cannot hold"),
        ("{fill: 0.5, shape: [1], dtype: int8}", "int8 cannot hold '0.5'"),
        ("{values: [1, 2], shape: [3]}", "2 values do not fit"),
        ('{values: ["99999999999*1"]}', "past its limit"),
        ("{from: w, shape: [4, 6]}", "use `expect`"),
        ("{from: w, ops: [{add: w_g}]}", "not a number; a tensor is given as"),
        ('{from: w, ops: [{add: {from: "12"}}]}', "do not broadcast"),
        ("{from: w, ops: [{log: 2}]}", "takes nothing"),
        ("{from: codes, ops: [log]}", "cast it first"),
        ("{from: w, ops: [{take: {indices: [4]}}]}", "only length 4"),
        ('{from: w, ops: [{take: {indices: ["0:999999999999"]}}]}', "past its limit"),
        ("{from: w, ops: [{broadcast: [20000000, 4, 6]}]}", "past its limit"),
        ("{from: w, ops: [{concat: {axis: 0}}]}", "needs the other tensors"),
        ("{from: codes, ops: [{dequantize: {axis: 0}}]}", "needs scale"),
        pytest.param(str({"from": "w", "ops": ["abs"] * 65}), "limit of 64 ops", id="long"),
        pytest.param(str(nested(40)), "limit of 96", id="deep"),
    ],
)
def test_a_bad_description_is_refused_at_once_with_its_line(description, message, tmp_path):
    (tmp_path / "c.yaml").write_text(f"tensors:\n  good: w\n  bad: {description}\n")
    started = time.perf_counter()
    with pytest.raises(converter.ConfigError, match=f"c.yaml:3: .*{message}"):
        converter.convert(MODEL, config=tmp_path / "c.yaml", dry_run=True)
    assert time.perf_counter() - started < 5


@pytest.mark.parametrize("extra", [{"layers": {"w": "v"}}, {"fold_batchnorm": True}, {"expect": {"conv": 1}}])
def test_nothing_about_layers_goes_with_tensors(extra):
    with pytest.raises(converter.ConfigError, match="cannot go with it"):
        planned(layout="pytorch", tensors={"a": "w"}, **extra)


def test_tensors_for_one_framework_do_not_pass_for_anothers():
    with pytest.raises(converter.ConfigError, match="laid out for pytorch, and not for keras"):
        converter.convert(MODEL, config={"layout": "pt", "tensors": {"a": "w"}}, layout="keras", dry_run=True)

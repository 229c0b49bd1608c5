import json
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import converter
from converter.tensor import MappedFile, Stored
from tests.support.models import (
    NUMERIC_TYPES,
    SHARED_MODELS,
    assert_identical,
    branch,
    fingerprint,
    graph_of,
    model_bytes,
    model_of,
    random_array,
    save_model,
    stored_arrays,
    typed_tensor,
)
from tests.support.outputs import as_written, read_arrays, read_under_original_names, snapshot
from tests.support.seeds import EXAMPLE_CONFIGS, small_network


def assert_holds_every_weight(output, source):
    """Top-level weights under their names, inner ones under any; and nothing that the model lacks."""
    written = read_under_original_names(output)
    graph = onnx.load(source).graph
    required, possible = Counter(), Counter()
    for name, array, is_constant, is_top_level in stored_arrays(graph):
        expected = as_written(array, output.suffix)
        possible[fingerprint(expected)] += 1
        if not (is_constant and array.size <= 64 and array.dtype.name in ("int32", "int64", "bool")):
            required[fingerprint(expected)] += 1
            if is_top_level:
                assert_identical(written[name], expected)
    for node in graph.node:
        for attribute in node.attribute if node.domain == "ai.onnx.ml" else ():
            if attribute.floats or attribute.ints:
                expected = np.array(attribute.floats or attribute.ints, "f4" if attribute.floats else "i8")
                required[fingerprint(expected)] += 1
    found = Counter(map(fingerprint, written.values()))
    assert not required - found
    assert not found - (possible | required)


@pytest.mark.parametrize("source", SHARED_MODELS, ids=lambda path: path.stem)
def test_real_model(source, suffix, tmp_path):
    converter.convert(source, output := tmp_path / f"out{suffix}")
    assert_holds_every_weight(output, source)


def random_graph(rng, depth):
    types = [name for name in NUMERIC_TYPES if name != "complex128"]
    tensors, nodes = [], []
    for name in rng.choice(
        ["w", "b", "a/b", "a", "/c", "0", "é.npy", "é"], rng.integers(2, 8), replace=False
    ):
        array = random_array(
            rng, rng.choice(types), rng.choice([0, 1, 2, 3, 5, 11], rng.integers(4)).tolist()
        )
        tensor = (typed_tensor if rng.random() < 0.4 else numpy_helper.from_array)(array, str(name))
        if tensors and rng.random() < 0.4:
            nodes.append(helper.make_node("Constant", [], [str(name)], value=tensor))
        else:
            tensors.append(tensor)
    for number in range(rng.integers(3) if depth else 0):
        nodes.append(branch(f"if{number}", *(graph_of(*random_graph(rng, depth - 1)) for _ in range(2))))
    return tensors, nodes


def test_random_models(suffix, tmp_path, rng, any_blocks):
    for number in range(12):
        options = {"save_as_external_data": number % 3 == 0, "size_threshold": 50, "convert_attribute": True}
        source, output = tmp_path / f"{number}.onnx", tmp_path / f"{number}{suffix}"
        onnx.save(model_of(*random_graph(rng, depth=2)), source, **options)
        converter.convert(source, output)
        assert_holds_every_weight(output, source)


def test_dtype_casts_floats_but_not_scalars_or_integers(tmp_path):
    kept = {"scalar": np.array(1e-12, np.float32), "integers": np.arange(3)}
    floats = {"one": np.array([0.1], np.float32), "double": np.array([0.1, 0.2])}
    converter.convert(model_bytes(kept | floats), output := tmp_path / "out.npz", dtype="fp16")
    assert_identical(read_arrays(output), kept | {name: array.astype("f2") for name, array in floats.items()})


def test_overflow_names_the_model_and_the_tensor(tmp_path):
    source = save_model(tmp_path / "m.onnx", {"mask": np.array([-1e9], np.float32)})
    with pytest.raises(converter.ConversionError, match=r"m\.onnx: tensor 'mask'.*overflow float16"):
        converter.convert(source, tmp_path / "out.npz", dtype="float16")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    "config", [None, *sorted(EXAMPLE_CONFIGS.glob("*.yaml"))], ids=lambda c: c and c.stem
)
def test_a_dry_run_reads_no_weights(config, tmp_path, monkeypatch):
    for owner, method in ((Stored, "pieces"), (Stored, "untracked"), (MappedFile, "view")):
        monkeypatch.setattr(owner, method, lambda *_: pytest.fail("weights were read"))
    report = tmp_path / "report.json"
    result = converter.convert(
        small_network(), tmp_path / "out.h5", config=config, dry_run=True, report=report
    )
    assert list(snapshot(tmp_path)) == ["report.json"]
    assert [tensor["name"] for tensor in json.loads(report.read_text())["tensors"]] == list(
        result.plan.entries
    )


def test_report(tmp_path):
    conv = helper.make_node("Conv", ["x", "w"], ["y"], group=2)
    model = model_bytes({"w": np.ones((4, 1, 3), np.float32), "unused": 1.0}, [conv])
    config = {"rules": [{"from": "w", "to": "kernel", "ops": ["transpose"]}, {"drop": "unused"}]}
    converter.convert(model, tmp_path / "out.npz", config=config, report=tmp_path / "r.json")
    report = json.loads((tmp_path / "r.json").read_text())
    (tensor,) = report["tensors"]
    assert (tensor["name"], tensor["shape"], tensor["steps"]) == ("kernel", [3, 1, 4], ["transpose"])
    assert tensor["sources"] == [{"name": "w", "dtype": "float32", "shape": [4, 1, 3]}]
    assert list(report["left_out"]) == ["unused"]
    assert (report["convs"][0]["group"], report["convs"][0]["kernel_shape"]) == (2, [3])


def test_progress_rises_to_the_total(suffix, tmp_path, small_blocks):
    calls = []
    arrays = {"a": np.ones(100, np.float32), "b": np.ones(30, NUMERIC_TYPES["int4"])}
    output = tmp_path / f"out{suffix}"
    converter.convert(
        model_bytes(arrays), output, max_shard_size=99, progress=lambda *call: calls.append(call)
    )
    assert calls == sorted(calls) and len(calls) > 5
    assert (calls[0], calls[-1]) == ((0, 430), (430, 430))


def test_the_layouts_are_listed_when_one_is_needed():
    with pytest.raises(converter.ConfigError, match=r"add --layout pytorch, keras, flax, flax-linen or mlx$"):
        converter.convert(small_network(), config={"fold_batchnorm": True}, dry_run=True)

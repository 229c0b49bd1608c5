"""Each weight keeps its storage, and the rest of the file its bytes."""

import hashlib
import os

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import converter
from converter import ConversionError, MatchError, OutputError
from tests.refitting.helpers import nudged, ported, refitted, saved, stored
from tests.support import wire
from tests.support.command import linux_only, run
from tests.support.models import (
    NUMERIC_TYPES,
    SHARED_MODELS,
    assert_identical,
    external_tensor,
    model_bytes,
    model_of,
    random_array,
    save_model,
    typed_tensor,
)
from tests.support.seeds import model_of_many_parts

UNKNOWN = wire.field(999, b"from a later version")


@pytest.mark.parametrize("path", SHARED_MODELS, ids=lambda path: path.name)
def test_a_real_file_with_its_own_weights_is_the_same_file(path, tmp_path):
    converter.convert(path, tmp_path / "own.npz")
    result = converter.refit(path, tmp_path / "own.npz", tmp_path / path.name)
    assert not result.changed
    for written in result.files:
        assert (path.parent / os.path.basename(written)).read_bytes() == open(written, "rb").read()  # noqa: SIM115


@pytest.mark.parametrize("dtype", NUMERIC_TYPES)
@pytest.mark.parametrize("style", ["raw", "packed", "unpacked", "mixed", "external"])
def test_every_type_in_every_storage(dtype, style, rng, tmp_path):
    def model_with(array, name):
        if style == "external":
            (tmp_path / f"{name}.bin").write_bytes(b"abc" + numpy_helper.from_array(array).raw_data + b"xyz")
            tensor = external_tensor(
                array, "w", f"{name}.bin", offset=3, length=len(numpy_helper.from_array(array).raw_data)
            )
            return save_model(tmp_path / f"{name}.onnx", [tensor])
        raw = numpy_helper.from_array(array, "w").SerializeToString()
        encoded = raw if style == "raw" else wire.encoded(typed_tensor(array, "w"), style)
        (tmp_path / f"{name}.onnx").write_bytes(wire.model_with(encoded + UNKNOWN) + UNKNOWN)
        return tmp_path / f"{name}.onnx"

    old, new = (random_array(rng, dtype, (5, 31)) for _ in range(2))
    if old.dtype.kind in "fcV":  # Protobuf's own floats do not keep a NaN's bits.
        with np.errstate(invalid="ignore"):
            old, new = (np.where(array != array, np.ones((), array.dtype), array) for array in (old, new))
    converter.convert(model_with(new, "donor"), tmp_path / "tuned.npz")
    result, path = refitted(source := model_with(old, "old"), tmp_path / "tuned.npz", tmp_path)
    assert result.changed == ["w"]
    assert_identical(stored(path)["w"], new)
    before, after = (
        onnx.load(each, load_external_data=False).graph.initializer[0] for each in (source, path)
    )
    assert [field.name for field, _ in after.ListFields()] == [field.name for field, _ in before.ListFields()]
    assert path.read_bytes().count(UNKNOWN) == source.read_bytes().count(UNKNOWN)


def test_weights_wherever_they_live(rng, tmp_path, any_blocks):
    model = model_of_many_parts()
    model.graph.node.extend(
        [
            helper.make_node("Constant", [], ["one"], value_float=3.0),
            helper.make_node("Scaler", ["x"], ["z"], "scaler", domain="ai.onnx.ml", scale=[1.0, 2.0]),
        ]
    )
    source = model.SerializeToString() + UNKNOWN
    old = ported(source)
    assert refitted(source, old, tmp_path)[1].read_bytes() == source
    result, path = refitted(source, new := nudged(old, rng), tmp_path)
    assert len(result.changed) == len(old) == 11
    assert_identical(ported(path), new)
    assert (
        numpy_helper.to_array(onnx.load(path).functions[1].node[0].attribute[0].t).tolist()
        == new["b"].tolist()
    )
    again = converter.refit(path, saved(tmp_path, old), tmp_path / "again.onnx")
    back, original = onnx.load(again.files[0]), onnx.load_from_string(source)
    for each in (back, original):
        del each.graph.sparse_initializer[:]
    assert back == original


@pytest.fixture
def external(tmp_path, rng):
    """Two files, one in a folder; `c` has the bytes of `a`."""
    a, b = rng.standard_normal((2, 4, 4), np.float32)
    (tmp_path / "in/sub").mkdir(parents=True)
    (tmp_path / "in/one").write_bytes(data := b"head" + a.tobytes() + b"tail")
    (tmp_path / "in/sub/two").write_bytes(b.tobytes())
    stated = {"offset": 4, "length": 64, "checksum": hashlib.sha1(data).hexdigest()}
    tensors = [
        *(external_tensor(a, name, "one", **stated) for name in "ac"),
        external_tensor(b, "b", "sub/two"),
    ]
    return save_model(tmp_path / "in/model.onnx", tensors), {"a": a, "b": b, "c": a}


@pytest.mark.parametrize("output", ["in/new.onnx", "out/model.onnx"])
def test_external_data_goes_along(output, external, tmp_path):
    source, old = external
    inputs = {path: path.read_bytes() for path in source.parent.rglob("*") if path.is_file()}
    new = old | {"a": old["a"] + 1, "b": old["b"] * 2}
    result = converter.refit(source, saved(tmp_path, new), tmp_path / output)
    assert len(result.files) == 3
    assert_identical(stored(tmp_path / output), new)
    assert_identical(ported(tmp_path / output), new)  # This verifies the checksum.
    assert {path: path.read_bytes() for path in inputs} == inputs


def test_a_failure_leaves_the_old_output(external, tmp_path):
    source, old = external
    output = tmp_path / "out/new.onnx"
    converter.refit(source, saved(tmp_path, old), output)
    before = {path: path.read_bytes() for path in output.parent.iterdir()}
    huge = saved(tmp_path, old | {"b": np.full((4, 4), 1e300)})
    with pytest.raises(OutputError, match="exists"):
        converter.refit(source, huge, output)
    with pytest.raises(ConversionError, match=r"'b'.*overflow float32"):
        converter.refit(source, huge, output, force=True)
    assert {path: path.read_bytes() for path in output.parent.iterdir()} == before


def test_no_input_is_replaced(external, tmp_path):
    source, old = external
    weights = saved(tmp_path, old)
    for output in (source, weights, source.parent / "one"):
        with pytest.raises(OutputError, match="binary ONNX" if output is weights else "never replaced"):
            converter.refit(source, weights, output, force=True)


def test_keys_and_shapes_must_fit(tmp_path):
    ones = np.ones(3, np.float32)
    source = model_bytes({"fc.weight": ones, "fc.bias": ones * 2})
    for given, message in [
        ({"fc.weight": ones}, r"(?s)lacks.*--allow-missing.*fc\.bias"),
        ({"fc.weight": ones, "fc.bais": ones}, r"(?s)no place.*fc\.bais; did you mean 'fc\.bias'"),
        (
            {"fc.weight": ones[:2], "fc.bias": ones},
            r"'fc\.weight' has the shape \[2\], and the port gives \[3\]",
        ),
        ({"fc.weight": ones.astype("int8"), "fc.bias": ones}, "is int8"),
    ]:
        with pytest.raises(MatchError, match=message):
            refitted(source, given, tmp_path)
    assert not (tmp_path / "new.onnx").exists()
    result, path = refitted(
        source, {"fc.weight": ones * 5, "aux.w": ones}, tmp_path, allow_missing=["*.bias", "aux"]
    )
    assert (result.kept, result.ignored) == (["fc.bias"], ["aux.w"])
    assert_identical(stored(path), {"fc.weight": ones * 5, "fc.bias": ones * 2})


def test_a_dry_run_leaves_nothing(tmp_path):
    weights = saved(tmp_path, {"w": np.zeros(2, np.float32)})
    result = converter.refit(
        model_bytes({"w": np.ones(2, np.float32)}), weights, tmp_path / "a/b.onnx", dry_run=True
    )
    assert result.changed == ["w"] and "Would write" in str(result)
    assert list(tmp_path.iterdir()) == [weights]


@linux_only
@pytest.mark.parametrize("options", [[], ["--layout", "pytorch"]])
def test_the_command_streams(options, tmp_path):
    matrix = np.arange(1 << 26, dtype=np.float32).reshape(8192, -1)
    product = helper.make_node("MatMul", ["x", "fc.weight"], ["y"])
    onnx.save(model_of({"fc.weight": matrix}, [product]), source := tmp_path / "model.onnx")
    (key,) = converter.convert(source, dry_run=True, layout=options[1] if options else None).plan.entries
    report = (
        "print('numpy' in sys.modules, [l for l in open('/proc/self/status') if 'VmHWM' in l][0].split()[1])"
    )
    weights = saved(tmp_path, {key: matrix + 1})
    done = run("refit", source, weights, "-o", tmp_path / "new.onnx", *options, after=report)
    assert done.returncode == 0 and "Unproved" in done.stdout, done.stderr
    has_numpy, kilobytes = done.stdout.split()[-2:]
    assert int(kilobytes) < 250_000 and has_numpy == str(bool(options))
    assert np.array_equal(stored(tmp_path / "new.onnx")["fc.weight"], (matrix.T if options else matrix) + 1)
    for path in tmp_path.iterdir():
        path.unlink()

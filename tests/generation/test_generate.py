"""The command and the function: what appears, and what is refused."""

import sys

import numpy as np
import onnx
import pytest
from onnx import helper

import converter
from converter.cli import main
from converter.frameworks.pytorch.spelling import PyTorchSpelling
from tests.generation.generated import generated, outputs
from tests.generation.graphs import Graph, assert_close, truth
from tests.support import command
from tests.support.models import SHARED_MODELS


@pytest.fixture
def path(rng, tmp_path):
    g = Graph()
    x = g.Conv(g.input("image", ["batch", 3, "height", "width"]), rng.normal(size=(2, 3, 3, 3)))
    onnx.save(g.model(g.Softplus(x)), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_the_folder_works_from_anywhere_without_this_package(path, tmp_path, capsys):
    assert main(["generate", str(path), "--layout", "pytorch", "-o", str(tmp_path / "net")]) == 0
    assert "Proved" in (printed := capsys.readouterr().out) and "image [2, 3, 67, 67]" in printed
    assert sorted(file.name for file in (tmp_path / "net").iterdir()) == ["model.py", "model.safetensors"]
    (tmp_path / "net").rename(tmp_path / "moved")
    script = (
        f"import runpy, torch; model = runpy.run_path({str(tmp_path / 'moved/model.py')!r})['load']()\n"
        "print(model.training, *model(torch.ones(5, 3, 9, 7)).shape, 'converter' in sys.modules); sys.exit()"
    )
    assert command.run(before=script).stdout.split() == ["False", "5", "2", "7", "5", "False"]


def test_all_operations_that_cannot_be_written_are_named_at_once(tmp_path):
    g = Graph()
    x = g.input("x", [1, 3, 4, 4])
    results = (
        g.Det(g.Det(x)),
        g.Unique(x),
        g.MaxPool(x, outputs=2, kernel_shape=[2, 2])[1],
        g.Relu(x, novel=1),
    )
    g.nodes.append(helper.make_node("Relu", [x], ["own"], "mine", domain="com.example"))
    with pytest.raises(converter.ConversionError) as refusal:
        generated(g.model(*results, "own"), tmp_path / "net", "pytorch")
    expected = ["'Det' (node", "'Unique'", "'MaxPool'", "'novel'", "'com.example.Relu' (node 'mine')"]
    assert [sum(text in problem for problem in refusal.value.problems) for text in expected] == [1] * 5
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "wrong", ["F.relu(x)", "F.softplus(x).transpose(2, 3)", "F.softplus(x[:1])", "x.nothing()"]
)
def test_a_wrong_model_never_appears(wrong, path, tmp_path, monkeypatch):
    converter.generate(path, tmp_path / "old", layout="pytorch")
    before = {file: file.read_bytes() for file in (tmp_path / "old").iterdir()}
    monkeypatch.setitem(PyTorchSpelling.table, "softplus", wrong)
    for folder in ("new", "old"):
        with pytest.raises(converter.ConversionError, match=r"model\.onnx: .*the generated"):
            converter.generate(path, tmp_path / folder, layout="pytorch", force=True)
    assert {file: file.read_bytes() for file in (tmp_path / "old").iterdir()} == before
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.onnx", "old"]


def test_an_edited_model_is_not_replaced_without_force(path, tmp_path):
    (tmp_path / "model.py").write_text("mine")
    with pytest.raises(converter.OutputError, match="--force"):
        converter.generate(path, tmp_path, layout="pytorch")
    assert (tmp_path / "model.py").read_text() == "mine"


def test_without_the_framework_it_says_what_to_install_or_writes_unproved(path, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx.nn", None)
    with pytest.raises(converter.MissingExtraError, match=r"(?s)pip install mlx.*--no-proof"):
        converter.generate(path, tmp_path / "net", layout="mlx")
    assert not (tmp_path / "net").exists()
    assert not converter.generate(path, tmp_path / "net", layout="mlx", proof=False).proved


def test_no_proof_imports_no_framework_and_no_runtime(path, tmp_path):
    after = "print([name for name in ('torch', 'keras', 'onnx', 'onnxruntime') if name in sys.modules])"
    done = command.run(
        "generate", path, "--layout", "keras", "-o", tmp_path / "net", "--no-proof", after=after
    )
    assert done.stdout.splitlines()[-2:] == ["Unproved: the model was not run.", "[]"]


@pytest.mark.parametrize("options", [{"layout": "flax-linen"}, {"layout": "mlx", "dtype": "float64"}])
def test_options_that_do_not_apply_are_refused(options, path, tmp_path):
    with pytest.raises(converter.ConfigError, match="but not"):
        converter.generate(path, tmp_path / "net", **options)


def test_tuned_weights_go_back_into_the_file(path, rng, tmp_path):
    model = generated(path, tmp_path / "net", "pytorch")[1]["load"]()
    for parameter in model.parameters():
        parameter.data += 0.25
    converter.refit(path, model, tmp_path / "new.onnx")
    image = rng.normal(size=(1, 3, 5, 5)).astype(np.float32)
    assert_close(outputs("pytorch", model, [image]), truth(onnx.load(tmp_path / "new.onnx"), [image]))


QUICK = ("aecmos", "dtln_2", "gtcrn_simple", "magika", "ort_nbits", "ppocr_cls", "silero_v6")


@pytest.mark.parametrize("layout", ["pytorch", "mlx"])
@pytest.mark.parametrize(
    "file", [file for file in SHARED_MODELS if file.stem in QUICK], ids=lambda file: file.stem
)
def test_real_models_are_proved(file, layout, tmp_path):
    assert converter.generate(file, tmp_path, layout=layout).proved


@pytest.mark.parametrize("on_numbers", [False, True])
@pytest.mark.parametrize(
    ("op", "count", "cause"),
    [("Sub", 3, "3 inputs"), ("Neg", 2, "2 inputs"), ("Where", 2, "2 inputs"), ("Max", 0, "is missing")],
)
def test_a_wrong_number_of_operands_is_refused(op, count, cause, on_numbers, tmp_path):
    g = Graph()
    x = g.input("x", ["length", 3])
    operand = g.Shape(x) if on_numbers else x
    model = g.model(getattr(g, op)(*[operand] * count or [operand, "", operand]))
    with pytest.raises(converter.ConversionError, match=f"'{op}'.*{cause}"):
        generated(model, tmp_path, "pytorch", proof=False)


def test_a_missing_attribute_is_named(tmp_path):
    g = Graph()
    model = g.model(g.MaxPool(g.input("x", [1, 4, 4, 4])))
    with pytest.raises(converter.ConversionError, match="'kernel_shape' is missing"):
        generated(model, tmp_path, "pytorch", proof=False)


def test_an_empty_input_where_a_number_belongs_is_named(tmp_path):
    g = Graph()
    model = g.model(g.Add(g.input("x", [4]), g.HannWindow(np.zeros(0, "int64"))))
    with pytest.raises(converter.ConversionError, match=r"'HannWindow'.*input 0 holds no number"):
        generated(model, tmp_path, "pytorch", proof=False)


def test_the_summary_counts_the_inputs_that_it_does_not_list(tmp_path, capsys):
    graph = Graph()
    total = graph.Sum(*(graph.input(name, [2, 3]) for name in "abcde"))
    (path := tmp_path / "m.onnx").write_bytes(graph.model(graph.MatMul(total, np.eye(3))).SerializeToString())
    assert main(["generate", str(path), "--layout", "pytorch", "-o", str(tmp_path / "out")]) == 0
    assert "c [2, 3] and 2 more" in capsys.readouterr().out

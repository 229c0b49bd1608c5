"""The source reads as a person's would."""

import ast
import importlib
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

import converter
from converter.frameworks import spelling_for
from scripts import make_arcface
from tests.generation.generated import LAYOUTS, generated, outputs
from tests.generation.graphs import Graph, assert_close, truth
from tests.zoo.export import export, strip_names

every_layout = pytest.mark.parametrize("layout", LAYOUTS)
ALLOWED_IMPORTS = {"pathlib", "itertools", "numpy", "safetensors", "torch", "keras", "jax", "flax", "mlx"}


def source_of(model, folder, layout="pytorch"):
    return generated(model, folder, layout, proof=False)[0].source


def assert_tidy(result, most_lines):
    lines = result.source.splitlines()
    assert len(lines) <= most_lines and max(map(len, lines)) <= 88
    imported = {re.split(r"[ .]", line)[1] for line in lines if line.startswith(("import ", "from "))}
    assert imported <= ALLOWED_IMPORTS
    pytest.importorskip("ruff")
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", result.files[0]]
    checked = subprocess.run(command, capture_output=True, text=True)
    assert not checked.returncode, checked.stdout


@every_layout
def test_arcface_is_stages_of_blocks(layout, tmp_path):
    result, module = generated(make_arcface.EXAMPLE, tmp_path, layout, proof=False)
    assert_tidy(result, 120)
    assert [len(stage.blocks) for stage in module["build"]().stages] == [2, 3, 13, 2]
    image = np.random.default_rng(0).standard_normal((1, 3, 112, 112), np.float32)
    assert_close(outputs(layout, module["load"](), [image]), truth(onnx.load(make_arcface.EXAMPLE), [image]))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return export("postnorm_encoder", "torchscript", False, tmp_path_factory.mktemp("encoder"))


@every_layout
def test_an_encoder_without_names_is_a_list_of_blocks(layout, encoder, tmp_path):
    result, module = generated(strip_names(onnx.load(encoder)), tmp_path, layout)
    assert_tidy(result, 150)
    assert len(module["build"]().blocks) == 2
    for word in ("dot_product_attention(", "gelu(", "LayerNorm", "self.query"):
        assert word in result.source
    assert "erf" not in result.source and "softmax" not in result.source


def test_attention_is_found_with_its_heads_merged_into_the_batch(rng, tmp_path):
    g = Graph()
    x = g.input("x", [1, 2, 5, 4])
    query, key, value = (g.Reshape(g.MatMul(x, rng.normal(size=(4, 4))), [2, 5, 4]) for _ in range(3))
    scores = g.Reshape(g.MatMul(g.Mul(query, 0.5), g.Transpose(key, perm=[0, 2, 1])), [1, 2, 5, 5])
    weights = g.Softmax(g.Reshape(g.Add(scores, g.input("mask", [1, 1, 5, 5])), [2, 5, 5]))
    result, _ = generated(g.model(g.Reshape(g.MatMul(weights, value), [1, 2, 5, 4])), tmp_path, "pytorch")
    assert "scaled_dot_product_attention" in result.source and "softmax" not in result.source


def test_recovered_names_are_used(encoder, tmp_path):
    keys = generated(encoder, tmp_path, "pytorch", proof=False)[0].plan.entries
    assert {"word_embeddings.weight", "encoder.1.attention_query.weight", "pooler.bias"} <= keys.keys()


def _tanh_gelu(g, x):
    cubic = g.Add(x, g.Mul(g.Mul(g.Mul(x, x), x), 0.044715))
    return g.Mul(x, g.Mul(0.5, g.Add(1.0, g.Tanh(g.Mul(0.7978846, cubic)))))


def _keras_norm(g, x):
    mean = g.ReduceMean(x, [-1])
    centred = g.Sub(x, mean)
    factor = g.Mul(
        g.Reciprocal(g.Sqrt(g.Add(g.ReduceMean(g.Mul(centred, centred), [-1]), 1e-3))), np.arange(1.0, 7)
    )
    return g.Add(g.Mul(x, factor), g.Sub(np.arange(6.0) / 7, g.Mul(mean, factor)))


def _rms(g, x, root=lambda g, mean: g.Sqrt(g.Add(mean, 1e-2))):
    return g.Mul(np.arange(2.0, 8), g.Div(x, root(g, g.ReduceMean(g.Pow(x, 2.0), [-1]))))


IDIOMS = {
    "F.gelu(x)": lambda g, x: g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, 1.4142135)), 1.0)), 0.5),
    'F.gelu(x, approximate="tanh")': _tanh_gelu,
    "F.silu(x)": lambda g, x: g.Div(x, g.Add(g.Exp(g.Neg(x)), 1.0)),
    "F.hardswish(x)": lambda g, x: g.Div(g.Mul(x, g.Clip(g.Add(x, 3.0), 0.0, 6.0)), 6.0),
    "F.mish(x)": lambda g, x: g.Mul(x, g.Tanh(g.Softplus(x))),
    "nn.LayerNorm(6, eps=0.001)": _keras_norm,
    "nn.RMSNorm(6, 0.01)": _rms,
}
NEAR_MISSES = {
    "gelu": lambda g, x: g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, 1.415)), 1.0)), 0.5),
    "silu": lambda g, x: g.Mul(x, g.Sigmoid(g.Mul(x, 1.702))),
    "hardswish": lambda g, x: g.Mul(x, g.HardSigmoid(x)),
    "RMSNorm": lambda g, x: _rms(g, x, lambda g, mean: g.Add(g.Sqrt(mean), 1e-6)),
}


@pytest.mark.parametrize("text", [*IDIOMS, *NEAR_MISSES])
def test_an_idiom_gets_its_name_only_if_it_is_that_function(text, tmp_path):
    g = Graph()
    model = g.model((IDIOMS | NEAR_MISSES)[text](g, g.input("x", [1, 3, 6])))
    assert (text in generated(model, tmp_path, "pytorch")[0].source) == (text in IDIOMS)


@every_layout
@pytest.mark.parametrize("centres", [False, True])
@pytest.mark.parametrize("epsilon", [1e-5, 1e-6, 1e-3])
def test_a_norm_without_weights_keeps_its_epsilon(layout, centres, epsilon, rng, tmp_path):
    g = Graph()
    x = g.input("x", [2, 6])
    x = g.Sub(x, g.ReduceMean(x, [-1])) if centres else x
    model = g.model(g.Div(x, g.Sqrt(g.Add(g.ReduceMean(g.Mul(x, x), [-1]), epsilon))))
    quiet = [rng.normal(size=(2, 6)).astype("f4") * 1e-3]
    loaded = generated(model, tmp_path, layout, proof=False)[1]["load"]()
    assert_close(outputs(layout, loaded, quiet), truth(model, quiet))


def test_a_layer_gets_the_bias_that_is_added_behind_its_reshapes(rng, tmp_path):
    g = Graph()
    x = g.Conv(g.Unsqueeze(g.input("x", [1, 3, 8]), [2]), rng.normal(size=(6, 3, 1, 3)))
    x = g.Add(g.Squeeze(g.Transpose(x, perm=[0, 2, 3, 1]), [1]), rng.normal(size=6))
    x = g.Reshape(g.MatMul(g.Reshape(x, [-1, 6]), rng.normal(size=(6, 2))), [1, 6, 2])
    result, _ = generated(g.model(g.Add(x, rng.normal(size=2))), tmp_path, "pytorch")
    assert set(result.plan.entries) == {"conv.weight", "conv.bias", "linear.weight", "linear.bias"}


def test_shape_arithmetic_is_python(tmp_path):
    g = Graph()
    x = g.input("x", ["batch", "length", 6])
    length = g.Gather(g.Shape(x), [1])
    padded = g.Pad(x, g.Concat([0, 0, 0, 0], g.Mod(g.Neg(length), [4]), [0], axis=0))
    source = generated(g.model(g.Slice(padded, [0], g.Div(length, [2]), [1])), tmp_path, "pytorch")[0].source
    assert "length = x.shape[1]" in source and "length // 2" in source and "-length % 4" in source
    assert "torch.tensor" not in source


HOSTILE = [
    '"""; import os; os.system("echo run"); """',
    "x\nraise SystemExit #",
    "\x1b[2Jforward",
    "lambda",
    "__class__",
    "torch",
    "self",
    "training",
    "layers",
    "ｅｖａｌ",
    "9" * 5000,
    "\\",
]


@every_layout
def test_names_from_the_model_stay_text(layout, rng, tmp_path):
    g = Graph()
    x = g.Sum(*(g.input(f"{name} ", [name, 3]) for name in HOSTILE[:9]))
    for at, name in enumerate(HOSTILE):
        weight = g.constant(rng.normal(size=(3, 3)), f"{name}.weight")
        x = (
            g.Tanh(g.MatMul(x, weight))
            if at % 3
            else g.Mul(g.MatMul(x, weight), g.constant(rng.normal(size=3), name))
        )
        x = [g.Sin, g.Cos, g.Relu, g.Neg, g.Abs][at * at % 5](x)
    g.nodes[-1].output[0] = result_name = HOSTILE[0] + "!"
    model = g.model(result_name)
    result, module = generated(model, tmp_path, layout, proof=False)
    assert result.source.isascii() and "\x1b" not in result.source and "\\" not in result.source
    called = {
        ast.unparse(node.func) for node in ast.walk(ast.parse(result.source)) if isinstance(node, ast.Call)
    }
    assert not {"os.system", "eval", "SystemExit"} & called
    arrays = list(rng.normal(size=(9, 2, 3)).astype(np.float32))
    assert_close(outputs(layout, module["load"](), arrays), truth(model, arrays))


def test_text_in_an_attribute_is_refused(tmp_path):
    g = Graph()
    with pytest.raises(converter.ConversionError, match="its mode"):
        source_of(g.model(g.Pad(g.input("x", [2, 3]), [0, 1, 0, 1], mode='a"); print("')), tmp_path, "flax")


@pytest.mark.parametrize(
    ("layout", "base"),
    [
        ("pytorch", "torch.nn.Module"),
        ("keras", "keras.Model"),
        ("flax", "flax.nnx.Module"),
        ("mlx", "mlx.nn.Module"),
    ],
)
def test_no_attribute_of_the_base_class_can_be_taken(layout, base):
    package, _, name = base.rpartition(".")
    cls = getattr(importlib.import_module(package), name)
    spelling = spelling_for(layout)
    names = {name for name in dir(cls if layout == "flax" else cls()) if re.fullmatch("[a-z].*[^_]", name)}
    assert names <= set(spelling.reserved.split())


def test_the_same_file_gives_the_same_source_in_any_process(encoder, tmp_path):
    script = (
        "import sys, converter; print(converter.generate(*sys.argv[1:], layout='flax', proof=False).source)"
    )
    runs = [
        subprocess.run(
            [sys.executable, "-c", script, encoder, tmp_path / str(at)], capture_output=True, check=True
        )
        for at in range(2)
    ]
    assert runs[0].stdout == runs[1].stdout


def unrolled(graph, x, seed, is_stepping):
    """Eight steps of a cell with weights of its own. Each reads the next row, or else all of them."""
    inner, outer = map(graph.constant, np.random.default_rng(seed).standard_normal((2, 8, 8)) / 3)
    state = graph.Neg(x)
    for step in range(8):
        given = graph.MatMul(graph.Gather(x, step), outer) if is_stepping else x
        state = graph.Tanh(graph.Add(graph.MatMul(state, inner), given))
    return state


@pytest.mark.parametrize("is_stepping", [False, True])
@pytest.mark.parametrize("layers", [1, 4, 12])
def test_unrolled_cells_keep_their_own_steps_and_weights(layers, is_stepping, tmp_path):
    graph, x = Graph(), np.random.default_rng(0).standard_normal((8, 2, 8), np.float32)
    y = graph.input("x", x.shape)
    for number in range(layers):
        y = graph.Add(y, unrolled(graph, y, number, is_stepping))
    _, module = generated(model := graph.model(y), tmp_path, "pytorch", proof=False)
    assert_close(outputs("pytorch", module["load"](), [x]), truth(model, [x]))

"""Tuned models, whose tape says what the exporter folded."""

import copy
import runpy

import numpy as np
import pytest
import torch
from onnx import helper
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import converter
from converter import ConfigError, ConversionError, MatchError
from tests.layers.graphs import Graph, assert_close, export, randomised, run
from tests.lockstep import frameworks
from tests.lockstep.frameworks import IMAGES
from tests.refitting.helpers import assert_computes, nudged, ported, refitted, state_of, stored, tuned
from tests.support import exports
from tests.support.models import assert_identical, branch, graph_of, model_of
from tests.support.ports import Net
from tests.zoo import ARCHITECTURES
from tests.zoo.export import randomised_source

X = torch.randn(2, 6, 6, generator=torch.Generator().manual_seed(0))
BATCH = np.random.default_rng(2).standard_normal((4, 8, 8, 3), np.float32)


def vector(*shape):
    return nn.Parameter(torch.ones(shape))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_zoo_into_other_classes(name, tmp_path):
    inputs, model = ARCHITECTURES[name].inputs(), ARCHITECTURES[name].target()
    converter.load_into(model, source := export(randomised_source(name), *inputs))
    assert refitted(source, model, tmp_path)[1].read_bytes() == source
    before = state_of(tuned(model).train())
    result, path = refitted(source, model, tmp_path)
    assert result.proved and model.training
    assert_identical(state_of(model), before)
    assert_computes(path, model, *inputs)


def standardised(m, x):
    w = m.fc.weight
    return x @ ((w - w.mean(1, keepdim=True)) / w.std(1, keepdim=True)).T


def biased(m, x):
    return m.fc(x) + m.table[torch.arange(6)[:, None] - torch.arange(6) + 5]


def scaled(m, x):
    return (m.conv(x).transpose(1, 2) * m.gamma).transpose(1, 2)


# Each is a model; and the plainer one that the file holds, unless the exporter does the folding.
FOLDS = {
    "weight norm": (lambda: weight_norm(nn.Conv1d(6, 4, 3)), lambda: nn.Conv1d(6, 4, 3)),
    "weight norm, kept": (lambda: weight_norm(nn.Conv1d(6, 4, 3)), None),
    "weight norm and batch norm": (
        lambda: nn.Sequential(weight_norm(nn.Conv1d(6, 4, 3, bias=False)), nn.BatchNorm1d(4)),
        lambda: nn.Conv1d(6, 4, 3),
    ),
    "layer scale": (
        lambda: Net(scaled, conv=nn.Conv1d(6, 4, 3), gamma=vector(4)),
        lambda: nn.Conv1d(6, 4, 3),
    ),
    "grouped transposed conv": (
        lambda: nn.Sequential(nn.ConvTranspose1d(6, 4, 3, 2, groups=2), nn.BatchNorm1d(4)),
        lambda: nn.ConvTranspose1d(6, 4, 3, 2, groups=2),
    ),
    "norm into the next layer": (
        lambda: nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 3)),
        lambda: Net(
            lambda m, x: m.fc((x - x.mean(-1, True)) / (x.var(-1, False, True) + 1e-5).sqrt()),
            fc=nn.Linear(6, 3),
        ),
    ),
    "exponent": (
        lambda: Net(lambda m, x: x * -m.a.exp() * (1 + m.b[:, None]), a=vector(6), b=vector(6)),
        None,
    ),
    "standardised": (lambda: Net(standardised, fc=nn.Linear(6, 3, bias=False)), None),
    "spread table": (lambda: Net(biased, fc=nn.Linear(6, 6), table=vector(11)), None),
    "tie": (lambda: Net(lambda m, x: m.fc(x).tanh() @ (m.fc.weight * 0.5), fc=nn.Linear(6, 6)), None),
}


@pytest.mark.parametrize("case", FOLDS)
def test_what_was_folded_is_folded_again(case, tmp_path):
    build, plain = FOLDS[case]
    source = export(randomised((plain or build)()), X, dynamo=plain is None and "kept" not in case)
    converter.load_into(model := build().eval(), source)
    assert refitted(source, model, tmp_path)[1].read_bytes() == source
    assert_computes(refitted(source, tuned(model), tmp_path)[1], model, X)


@pytest.mark.parametrize(
    ("build", "blamed"),
    [
        (lambda: nn.Linear(6, 6), "'bias'.*no bias"),
        (
            lambda: Net(lambda m, x: m.fc(x).tanh() * m.gain, fc=nn.Linear(6, 6, False), gain=vector(6)),
            "'gain'",
        ),
    ],
)
def test_a_tuned_value_without_a_place_is_refused_by_name(build, blamed, tmp_path):
    plain = nn.Linear(6, 6, bias=False)
    source = export(nn.Sequential(plain, nn.Tanh()) if "gain" in blamed else plain, X)
    converter.load_into(model := build(), source)
    with pytest.raises(ConversionError, match=blamed):
        refitted(source, tuned(model), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("file", "own"), [("half", "float"), ("half", "half"), ("float", "bfloat16")])
def test_types_stay_as_they_are(file, own, tmp_path):
    def build(dtype):
        layers = nn.Conv1d(6, 4, 3, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3)
        return getattr(randomised(nn.Sequential(*layers)), dtype)()

    x = getattr(X, file)()
    source, model = export(build(file), x), tuned(build(own))
    path = refitted(source, model, tmp_path)[1]
    assert {array.dtype for array in stored(path).values()} == {x.numpy().dtype}
    assert_close(run(path, x.numpy()), model.float()(X).detach().numpy(), 1e-2 if file == "half" else 2e-5)
    model[3].weight.data *= 1e6
    if file == "half":
        with pytest.raises(ConversionError, match=r"'3\.weight'.*overflow float16"):
            refitted(source, model, tmp_path)


def test_a_spread_table_beside_a_mask(tmp_path):
    """The port reads the table out of the sum of the two, but only the table may change."""
    mask, places = (
        -100.0 * (torch.arange(12).reshape(2, 1, 6) % 3 == 0),
        torch.arange(6)[:, None] - torch.arange(6) + 5,
    )
    model = randomised(
        Net(
            lambda m, x: (m.fc(x) + (mask + m.table[places])).softmax(-1),
            fc=nn.Linear(6, 6),
            table=vector(11),
        )
    )
    graph = Graph(2, 6, 6)
    product = graph.node("MatMul", "x", model.fc.weight.detach().numpy().T)
    bias = graph.node("Add", mask.numpy(), model.table[places].detach().numpy())
    graph.node("Softmax", graph.node("Add", graph.node("Add", product, model.fc.bias.detach().numpy()), bias))
    result, path = refitted(graph.bytes(), tuned(model), tmp_path)
    assert len(result.changed) == 3
    assert_close(run(path, X.numpy()), model(X).detach().numpy())


def test_every_branch_is_folded_and_proved(tmp_path):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = (nn.Sequential(nn.Conv1d(6, 4, 3), nn.BatchNorm1d(4)) for _ in range(2))

        def forward(self, x, flag):
            return self.a(x) if flag else self.b(x)

    def graph(name):
        weights = {f"{name}.w": rng.standard_normal((4, 6, 3), "f"), f"{name}.b": rng.standard_normal(4, "f")}
        made = graph_of(weights, [helper.make_node("Conv", ["x", *weights], [name])])
        made.output.append(helper.make_tensor_value_info(name, 1, [2, 4, 4]))
        return made

    rng = np.random.default_rng(0)
    proto = model_of(nodes=[branch("if", graph("a"), graph("b"))])
    proto.graph.input.extend(
        helper.make_tensor_value_info(*each) for each in [("x", 1, X.shape), ("flag", 9, [])]
    )
    proto.graph.output.append(helper.make_tensor_value_info("if_out", 1, [2, 4, 4]))
    path = refitted(proto.SerializeToString(), model := tuned(Branches()), tmp_path)[1]
    for flag in (False, True):
        assert_computes(path, model, X, torch.tensor(flag))


def test_a_head_for_training_is_left_out(tmp_path):
    def compute(m, x):
        return (m.fc(x), m.aux(x)) if m.training else m.fc(x)

    source = export(model := Net(compute, fc=nn.Linear(6, 2), aux=nn.Linear(6, 5)), X)
    trained = tuned(copy.deepcopy(model))
    result, path = refitted(source, state_of(trained), tmp_path, like=model)
    assert result.ignored == ["aux.weight", "aux.bias"]
    assert_computes(path, trained, X)


def test_a_checkpoint_with_the_model_that_it_belongs_to(tmp_path):
    source, _ = frameworks.exported(model := frameworks.pytorch(), IMAGES)
    before, trained = state_of(blank := frameworks.pytorch()), tuned(copy.deepcopy(model))
    state = {key: array for key, array in state_of(trained).items() if not key.startswith("left")}
    with pytest.raises(MatchError, match=r"(?s)lacks.*left\.weight"):
        refitted(source, state, tmp_path, like=blank)
    result, path = refitted(source, state, tmp_path, like=blank, allow_missing=["left"])
    trained.left = model.left
    assert result.proved and result.kept == ["left.weight", "left.bias"]
    assert_computes(path, trained, torch.from_numpy(IMAGES))
    assert_identical(state_of(blank), before)


def test_a_hugging_face_folder(tmp_path):
    import transformers

    config = transformers.LlamaConfig(vocab_size=50, tie_word_embeddings=True, **exports.WIDTHS)
    model, tokens = exports.trained(transformers.LlamaForCausalLM, config), torch.tensor([[3, 9, 27, 4]])
    wrapped = Net(lambda m, x: m.model(x, use_cache=False).logits, model=model)
    source = export(wrapped, tokens, dynamo=True, input_names=["input_ids"], output_names=["logits"])
    tuned(model).save_pretrained(tmp_path / "tuned")
    assert_computes(
        refitted(source, tmp_path / "tuned", tmp_path, like=tmp_path / "tuned")[1], wrapped, tokens
    )


def test_a_generated_model(tmp_path):
    source, _ = frameworks.exported(frameworks.pytorch(), IMAGES)
    code, weights = converter.generate(source, tmp_path / "generated", layout="pytorch").files
    assert refitted(source, weights, tmp_path, like=f"{code}:build")[1].read_bytes() == source
    model = tuned(runpy.run_path(code)["load"]())
    assert_computes(refitted(source, model, tmp_path)[1], model, torch.from_numpy(IMAGES))


def test_the_proof_stops_a_wrong_file(tmp_path, monkeypatch):
    source = export(model := nn.Linear(6, 2), X)
    monkeypatch.setattr("converter.refitting.solving.meet", lambda *_, **__: None)
    with pytest.raises(ConversionError, match="does not compute what Linear does"):
        refitted(source, tuned(model), tmp_path)
    assert not list(tmp_path.iterdir())


def train_pytorch(model):
    optimiser, x = torch.optim.SGD(model.train().parameters(), 0.05), torch.from_numpy(BATCH).movedim(-1, 1)
    for _ in range(3):
        optimiser.zero_grad()
        model(x).square().mean().backward()
        optimiser.step()
    return model.eval()(torch.from_numpy(IMAGES)).detach()


def train_keras(model):
    import keras

    model.compile(keras.optimizers.SGD(0.05), "mse")
    for _ in range(3):
        model.train_on_batch(BATCH, np.zeros((4, 5)))
    return keras.ops.convert_to_numpy(model(np.moveaxis(IMAGES, 1, -1)))


def train_flax(model):
    import jax
    from flax import nnx

    model.train()
    for _ in range(3):
        slopes = nnx.grad(lambda m: (m(BATCH) ** 2).mean())(model)
        nnx.update(model, jax.tree.map(lambda p, g: p - 0.05 * g, nnx.state(model, nnx.Param), slopes))
    model.eval()
    return model(np.moveaxis(IMAGES, 1, -1))


def train_mlx(model):
    import mlx.nn
    import mlx.optimizers

    optimiser, slopes = (
        mlx.optimizers.SGD(0.05),
        mlx.nn.value_and_grad(model.train(), lambda: (model(BATCH) ** 2).mean()),
    )
    for _ in range(3):
        optimiser.update(model, slopes()[1])
    return model.eval()(np.moveaxis(IMAGES, 1, -1))


@pytest.mark.parametrize("framework", ["pytorch", "keras", "flax", "mlx"])
def test_port_train_and_refit(framework, tmp_path):
    source, before = frameworks.exported(frameworks.pytorch(), IMAGES)
    model = getattr(frameworks, framework)()
    converter.load_into(model, source, calibrate=np.moveaxis(BATCH, -1, 1))
    expected = np.asarray(globals()[f"train_{framework}"](model))
    assert np.abs(expected - before).max() > 0.1
    result, path = refitted(source, model, tmp_path)
    assert len(result.folded) == 3
    assert_close(run(path, IMAGES), expected, 2e-5)
    for name in ["tuned.weights.h5", "tuned.keras"] if framework == "keras" else ():
        (model.save if name.endswith(".keras") else model.save_weights)(tmp_path / name)
        path = refitted(source, tmp_path / name, tmp_path, like=frameworks.keras())[1]
        assert_close(run(path, IMAGES), expected, 2e-5)


def test_linen_variables(rng, tmp_path):
    from flax import linen
    from flax.traverse_util import unflatten_dict

    class Linen(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.BatchNorm(use_running_average=True)(linen.Dense(4, use_bias=False)(x))

    source, x = export(randomised(nn.Linear(6, 4)), X[0]), X[0].numpy()
    with pytest.raises(ConfigError, match="holds no weights"):
        refitted(source, Linen(), tmp_path)
    variables = nudged(ported(source, like=Linen()), rng)
    expected = np.asarray(Linen().apply(unflatten_dict(variables, sep="."), x))
    assert_close(run(refitted(source, variables, tmp_path, like=Linen())[1], x), expected)

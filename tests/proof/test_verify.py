import importlib
import os
import sys
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from safetensors.numpy import load_file, save_file
from torch import nn

import converter
from converter.api.verify import verify
from converter.frameworks import adapt
from converter.graph import build_graph
from converter.proof.inputs import Trial, candidate_feeds
from converter.proof.reference import Reference
from tests.zoo import ARCHITECTURES
from tests.zoo.export import export, randomised_source

os.environ.setdefault("KERAS_BACKEND", "jax")
EXAMPLES = Path(__file__).parents[2] / "examples" / "arcface"
ARCFACE = EXAMPLES / "arcface_r50_narrow.onnx"


@cache
def example(layout):
    pytest.importorskip({"pytorch": "torch"}.get(layout, layout))
    sys.path.insert(0, str(EXAMPLES))
    try:
        return importlib.import_module(f"arcface_{layout}")
    finally:
        sys.path.remove(str(EXAMPLES))


class Port:
    """A right port of the narrow ArcFace, in which to plant a fault."""

    def __init__(self, layout, weights):
        self.layout, self.weights = layout, weights
        self.model = example(layout).load(example(layout).narrow(), weights)
        self.live = adapt(self.model)

    def path(self, dotted):
        return dotted.replace(".", "_") if self.layout == "keras" else dotted

    def module(self, dotted):
        return self.live.survey.objects[self.path(dotted)]

    def first_weight(self, dotted):
        key = next(key for key in self.live.survey.parameters if key.startswith(f"{self.path(dotted)}."))
        return key, self.live.weights_of(self.path(dotted))[0]

    def blamed(self, dotted):
        result = verify(ARCFACE, self.model)
        assert not result
        assert result.divergence.path == self.path(dotted), result
        return result.divergence


@pytest.fixture(scope="module", params=["pytorch", "mlx", "flax", "keras"])
def shared_port(request, tmp_path_factory):
    weights = tmp_path_factory.mktemp("port") / ("w.h5" if request.param == "keras" else "w.safetensors")
    converter.convert(ARCFACE, weights, config="arcface-r50", layout=request.param)
    return Port(request.param, weights)


@pytest.fixture
def port(shared_port):
    yield shared_port
    example(shared_port.layout).load(shared_port.model, shared_port.weights)


def first_feed(path, model, **options):
    source = converter.load(path)
    return next(candidate_feeds(Reference(source, build_graph(source)), adapt(model), Trial(**options)))


def nodes(op_type):
    return [node.name for node in onnx.load(ARCFACE).graph.node if node.op_type == op_type]


def test_a_right_port_passes_from_its_weights_file(port):
    result = verify(ARCFACE, example(port.layout).narrow(), port.weights)
    assert result, result
    assert 0 < result.outputs[0].relative_error < 2e-5


def test_two_swapped_prelus_are_named(port):
    (key_a, a), (key_b, b) = port.first_weight("layer3.4.prelu"), port.first_weight("layer3.5.prelu")
    port.live.assign({key_a: b, key_b: a})
    divergence = port.blamed("layer3.4.prelu")
    assert divergence.node == nodes("PRelu")[12]
    assert repr(nodes("PRelu")[13]) in divergence.cause


@pytest.mark.parametrize(
    ("path", "cause"), [("layer2.1.bn1", "1e-05 in the ONNX model but 0.001"), ("layer2.1.bn2", "of 0.001")]
)
def test_a_wrong_epsilon_is_named(port, monkeypatch, path, cause):
    monkeypatch.setattr(port.module(path), "eps" if port.layout in ("pytorch", "mlx") else "epsilon", 1e-3)
    assert cause in port.blamed(path).cause


def test_same_padding_at_stride_two_is_named(port, monkeypatch):
    if port.layout in ("pytorch", "mlx"):
        port = Port(port.layout, port.weights)  # monkeypatch cannot restore their attributes
    conv = port.module("layer2.0.conv2")
    if port.layout == "keras":
        monkeypatch.setattr(port.model.get_layer("layer2_0_conv2_pad"), "padding", ((0, 0), (0, 0)))
        monkeypatch.setattr(conv, "padding", "same")
    elif port.layout == "flax":
        monkeypatch.setattr(conv, "padding", "SAME")
    else:
        conv.padding = (0, 0)
        prelu = port.module("layer2.0.prelu")
        if port.layout == "pytorch":
            padded = nn.Sequential(prelu, nn.ZeroPad2d((0, 1, 0, 1)))
        else:
            import mlx.core as mx
            import mlx.nn

            padded = mlx.nn.Sequential(prelu, lambda x: mx.pad(x, [(0, 0), (0, 1), (0, 1), (0, 0)]))
        port.model.layer2[0].prelu = padded
    divergence = port.blamed("layer2.0.conv2")
    assert "padding is [1, 1, 1, 1] in the ONNX model" in divergence.cause
    assert divergence.node == nodes("Conv")[9]


def test_a_missed_flatten_permutation_is_named(port):
    key, weight = port.first_weight("fc")
    if port.layout == "pytorch":
        hook = port.module("fc").register_forward_pre_hook(lambda _, x: x[0].view(1, 32, 49).mT.flatten(1))
    else:
        original = converter.load(ARCFACE).weights["fc.weight"].numpy()
        port.live.assign({key: original if original.shape == weight.shape else original.T})
    try:
        divergence = port.blamed("fc")
    finally:
        if port.layout == "pytorch":
            hook.remove()
    assert "flatten" in divergence.cause
    assert [divergence.node] == nodes("Gemm")


def test_weights_are_loaded_strictly(port, tmp_path, monkeypatch):
    weights = port.weights
    if port.layout == "keras":
        monkeypatch.setattr(port.module("fc"), "name", "head")
    else:
        tensors, weights = load_file(weights), tmp_path / "renamed.safetensors"
        tensors["head.bias"] = tensors.pop("fc.bias")
        save_file(tensors, weights)
    with pytest.raises(converter.MatchError, match=r"lacks '.*\n.*no place for '"):
        verify(ARCFACE, port.model, weights)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture_passes_and_its_last_damaged_matrix_is_named(name, tmp_path):
    path, model = export(name, "torchscript", True, tmp_path), randomised_source(name).train()
    result = verify(path, model)
    assert result, result
    assert all(module.training for module in model.modules())
    calls = []
    adapt(model).run(first_feed(path, model).ported, calls.append)
    kinds = (nn.Linear, nn.Conv1d, nn.Conv2d)
    victim = [call.path for call in calls if isinstance(model.get_submodule(call.path), kinds)][-1]
    model.get_submodule(victim).weight.data *= 1.5
    assert verify(path, model).divergence.path == victim


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.first, self.second = nn.Embedding(5, 8), nn.Linear(8, 200), nn.Linear(200, 3)
        self.activation = nn.GELU()

    def forward(self, tokens, mask):
        scores = self.second(self.activation(self.first(self.words(tokens)))) * mask[..., None]
        return {"scores": scores, "tags": scores.argmax(-1)}


class Reversed(Tagger):
    def forward(self, mask, tokens):
        return dict(reversed(super().forward(tokens, mask).items()))


@pytest.fixture
def tagger(tmp_path):
    path, ones = tmp_path / "tagger.onnx", torch.ones(1, 4, dtype=torch.long)
    axes = {name: {0: "batch", 1: "length"} for name in ("tokens", "mask")}
    names = {"input_names": list(axes), "output_names": ["scores", "tags"]}
    torch.onnx.export(Tagger(), (ones, ones.clone()), path, dynamo=False, dynamic_axes=axes, **names)
    return path


def test_seeded_tokens_are_valid_and_symbols_agree(tagger):
    inputs = first_feed(tagger, Tagger(), shapes={"tokens": (3, 50)}).onnx
    assert set(inputs["tokens"].flat) == set(range(5))
    assert np.array_equal(inputs["mask"], np.ones((3, 50)))


def test_inputs_and_outputs_pair_by_name(tagger):
    result = verify(tagger.read_bytes(), Reversed(), inputs={"tokens": [[4, 0]]})
    assert result
    assert result.inputs == {"tokens": (1, 2), "mask": (1, 2)}


def test_a_wrong_activation_is_placed_between_its_layers_with_external_data(tagger):
    onnx.save(onnx.load(tagger), tagger, save_as_external_data=True, location="tagger.data")
    model = Tagger()
    assert verify(tagger, model)
    assert verify(converter.load(tagger.read_bytes(), tagger.parent), model)
    model.activation = nn.ReLU()
    divergence = verify(tagger, model).divergence
    assert divergence.path == "second"
    assert "after 'first'" in divergence.cause


def test_half_precision_widens_the_tolerance(tagger):
    assert verify(tagger, Tagger().bfloat16()).outputs[0].passed
    assert not verify(tagger, Tagger().bfloat16(), rtol=4e-5).outputs[0].passed


def test_nan_and_missing_outputs_fail(tagger):
    model = Tagger()
    model.second.bias.data[0] = torch.nan
    assert not verify(tagger, model)
    model = Tagger()
    model.register_forward_hook(lambda _module, _inputs, result: result["scores"])
    assert [check.passed for check in verify(tagger, model).outputs] == [True, False]


def test_bad_inputs_and_a_model_that_cannot_run_are_errors(tagger):
    with pytest.raises(converter.ConfigError, match="did you mean 'tokens'"):
        verify(tagger, Tagger(), inputs={"token": [[1]]})
    with pytest.raises(converter.ModelError, match="onnxruntime cannot run"):
        verify(tagger, Tagger(), inputs={"tokens": [[99]]})
    with pytest.raises(converter.ConfigError, match="Linear cannot be run on tokens"):
        verify(tagger, nn.Linear(2, 2))


@pytest.mark.skipif(sys.platform == "win32", reason="symbolic links need a privilege")
def test_a_model_in_the_hugging_face_cache(tagger, tmp_path):
    onnx.save(onnx.load(tagger), tagger, save_as_external_data=True, location="tagger.data")
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    (snapshot / "tagger.onnx").symlink_to(tagger)
    (snapshot / "tagger.data").symlink_to((tmp_path / "tagger.data").rename(tmp_path / "blob"))
    model = Tagger()
    assert verify(snapshot / "tagger.onnx", model)
    model.first.bias.data += 1
    assert verify(snapshot / "tagger.onnx", model).divergence.path == "first"


class Counts(nn.Module):
    """Uses its integers as numbers, and not as indices."""

    def __init__(self, reverses=False):
        super().__init__()
        torch.manual_seed(0)
        self.fc, self.reverses = nn.Linear(16, 3), reverses

    def forward(self, x):
        return self.fc((x.flip(1) if self.reverses else x).float())


def test_integer_data_varies(tmp_path):
    torch.onnx.export(Counts(), (torch.ones(1, 16, dtype=torch.int64),), tmp_path / "m.onnx", dynamo=False)
    assert verify(tmp_path / "m.onnx", Counts())
    assert not verify(tmp_path / "m.onnx", Counts(reverses=True))


def test_widened_weights_get_the_tolerance_of_their_own_type(tmp_path):
    converter.convert(ARCFACE, tmp_path / "w.npz", config="arcface-r50", dtype="bfloat16")
    assert verify(ARCFACE, example("pytorch").narrow(), tmp_path / "w.npz")


def test_an_onnx_model_that_magnifies_rounding_is_blamed_and_not_a_layer(tmp_path):
    class Chaotic(nn.Linear):
        def forward(self, x):
            return (super().forward(x.double()) * 1e6).sin().float()

    torch.manual_seed(0)
    torch.onnx.export(Chaotic(8, 8).double(), (torch.ones(1, 8),), tmp_path / "m.onnx", dynamo=False)
    result = verify(tmp_path / "m.onnx", Chaotic(8, 8).double())
    assert (bool(result), result.unstable, result.divergence) == (False, True, None)


def test_a_mismatch_is_reported_for_a_model_with_a_scalar_input(tmp_path):
    class Scaled(nn.Linear):
        def forward(self, x, scale):
            return super().forward(x) * scale

    torch.manual_seed(0)
    torch.onnx.export(Scaled(8, 8), (torch.ones(1, 8), torch.ones(())), tmp_path / "m.onnx", dynamo=False)
    result = verify(tmp_path / "m.onnx", Scaled(8, 8))
    assert (bool(result), result.unstable) == (False, False)

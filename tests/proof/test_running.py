"""Caches, noise, a choice of outputs, and failures in the user's code."""

import numpy as np
import pytest
import torch
from torch import nn

import converter
from converter import verify
from converter.proof import noise
from tests.proof.ports import FRAMEWORKS, Function, exported, from_text, stateless

DRAWS = {
    "pytorch": lambda torch, x: x * torch.randn_like(x) + torch.empty(x.shape).uniform_(2, 5),
    "keras": lambda keras, x: x * keras.random.normal(x.shape) + keras.random.uniform(x.shape, 2, 5),
    "mlx": lambda mx, x: x * mx.random.normal(x.shape) + mx.random.uniform(2, 5, x.shape),
    "flax": lambda jax, x: (
        x * jax.random.normal(jax.random.key(0), x.shape)
        + jax.random.uniform(jax.random.key(1), x.shape, minval=2, maxval=5)
    ),
}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_both_sides_draw_the_same_noise_wherever_the_channels_lie(framework):
    text = """g (float[1, 3, 4, n] x) => (float[1, 3, 4, n] y) {
        a = RandomNormalLike<scale=%s>(x) b = RandomUniformLike<low=2.0, high=5.0>(x)
        c = Mul(x, a) y = Add(c, b)
    }"""
    model = stateless(framework, DRAWS.get(framework, DRAWS["flax"]))
    assert verify(from_text(text % 1.0), model)
    assert not verify(from_text(text % 1.01), model)


def test_noise_has_the_usual_moments_and_the_real_functions_come_back():
    drawn = noise.normal((4, 50, 60))
    assert abs(drawn.mean()) < 0.05 and abs(drawn.std() - 1) < 0.05
    real, source = torch.randn, from_text("g (float[9] x) => (float y) { y = RandomNormal<shape=[1]>() }")
    assert verify(source, Function(lambda x: torch.randn(1)))
    assert torch.randn is real and "uniform_" not in vars(torch.Tensor)


def test_a_seeded_draw_that_the_export_fixed_is_left_alone():
    def fixed():
        return torch.randn(9, generator=torch.Generator().manual_seed(1))

    source = from_text("g (float[9] x) => (float[9] y) { y = Add(x, w) }", w=fixed().numpy())
    assert verify(source, Function(lambda x: x + fixed()))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=50, initializer_range=0.3, attn_implementation="eager", **sizes
    )
    model = transformers.LlamaForCausalLM(config).eval()

    def step(tokens, mask, positions, key, value):
        cache = transformers.DynamicCache()
        cache.update(key, value, 0)
        logits = model(tokens, mask, positions, cache).logits
        return logits, cache.layers[0].keys, cache.layers[0].values

    wrapper = Function(step)
    wrapper.model = model
    axes = {"input_ids": {1: "length"}, "attention_mask": {1: "total"}, "position_ids": {1: "length"}}
    axes |= {f"past_key_values.0.{part}": {2: "past"} for part in ("key", "value")}
    tokens, past = torch.arange(3)[None], torch.randn(2, 1, 2, 4, 8)
    example = tokens, torch.ones(1, 7).long(), tokens + 4, *past
    names = {"input_names": list(axes), "output_names": ["logits", "present.0.key", "present.0.value"]}
    path = tmp_path_factory.mktemp("llama") / "m.onnx"
    return exported(path, wrapper, *example, dynamic_axes=axes, **names), model


@pytest.mark.parametrize("past", [0, 5])
def test_a_transformers_model_takes_and_gives_its_cache(llama, past):
    result = verify(*llama, shapes={"past_key_values.0.key": (1, 2, past, 8)} if past else None)
    assert result, result
    assert [check.shape for check in result.outputs] == [(1, 8, 50), *[(1, 2, 8 + past, 8)] * 2]


def test_outputs_can_be_chosen(tmp_path):
    both = Function(lambda x: (x.sin(), x.cos()))
    path = exported(tmp_path / "m.onnx", both, torch.ones(1, 5), output_names=["sin", "cos"])
    assert "--outputs" in str(verify(path, Function(torch.cos)))
    assert verify(path, Function(torch.cos), outputs=["cos"])
    assert not verify(path, Function(torch.cos), outputs=["sin"])
    with pytest.raises(converter.ConfigError, match="no output 'cosy'; did you mean 'cos'"):
        verify(path, both, outputs=["cosy"])


def test_outputs_of_one_shape_keep_their_order_whatever_their_numbers():
    path = from_text('g (float[1, 5] x) => (float[1, 5] "1", float[1, 5] "0") { "1" = Sin(x) "0" = Cos(x) }')
    assert verify(path, Function(lambda x: (x, x.sin(), x.cos())))
    assert not verify(path, Function(lambda x: (x.cos(), x.sin())))


def test_a_file_that_onnxruntime_refuses_runs_as_its_float_graph():
    source = from_text(
        "g (float[2, 5] x) => (float[2, 5] y) { y = Add<broadcast=1>(x, w) }", 6, w=np.ones(5, "f4")
    )
    assert verify(source, Function(lambda x: x + 1))


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_an_exception_is_shown_with_its_line(framework):
    def broken(_library, x):
        return {}["absent"]

    source = from_text("g (float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }")
    with pytest.raises(
        converter.ConfigError, match=r"(?s)absent.*test_running.py:\d+, in broken: return \{\}"
    ) as e:
        verify(source, stateless(framework, broken))
    assert e.value.__cause__ is not None


def test_a_run_leaves_no_cache_and_no_count_behind(tmp_path):
    class Caching(nn.Linear):
        def forward(self, x):
            self.calls += 1
            return x @ self.cache.setdefault("weight", self.weight.T.clone())

    model = Caching(4, 4, bias=False)
    model.cache, model.calls = {}, nn.Buffer(torch.zeros(()))
    source = from_text("g (float[1, 4] x) => (float[1, 4] y) { y = MatMul(x, w) }", w=np.eye(4, dtype="f4"))
    assert not verify(source, model)
    model.weight.data = torch.eye(4)
    assert verify(source, model)
    assert (model.cache, model.calls) == ({}, 0)

"""Third-party models under every layout. Those from the Hub are skipped if it is out of reach."""

import functools
import itertools
import re

import numpy as np
import pytest
from safetensors.numpy import load_file

import converter
from converter.errors import ConversionError
from converter.frameworks import FRAMEWORKS
from tests.layers.graphs import arrays, assert_close, plan, session
from tests.support.models import SHARED_MODELS

HUB = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm quantised": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "minilm checkpoint": ("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}
SHARED = {path.stem if path.stem != "model" else path.parent.name: path for path in SHARED_MODELS}
# What a framework cannot represent, and the setting that gets past it.
REFUSALS = {
    **{
        ("kokoro", name): ("no grouped 1-D ConvTranspose", {"variant": "dilated_input"})
        for name in [*FRAMEWORKS][1:]
    },
    ("aecmos", "flax"): ("hidden bias of the n gate", {"drop": True}),
    **{
        ("gtcrn_simple", name): ("no grouped 2-D ConvTranspose", {"variant": "dilated_input"})
        for name in ("keras", "flax-linen", "mlx")
    },
    ("gtcrn_simple", "flax"): ("hidden bias of the n gate", {"drop": True}),
}


@functools.cache
def download(name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        cached = hub.try_to_load_from_cache(*HUB[name])
        return cached if isinstance(cached, str) else hub.hf_hub_download(*HUB[name])
    except Exception as error:  # Each HTTP library has errors of its own.
        pytest.skip(f"{name} cannot be downloaded: {error}")


def true_minilm():
    weights = load_file(download("minilm checkpoint"))
    return {name: array for name, array in floats(weights).items() if not name.startswith("pooler.")}


def floats(weights):
    return {name: array for name, array in weights.items() if array.dtype.kind == "f"}


@pytest.mark.parametrize("optimised", [False, True])
def test_minilm_is_its_original_checkpoint(optimised, tmp_path):
    source, expected = download("minilm"), true_minilm()
    if optimised:
        session(source, source := tmp_path / "optimised.onnx")
    found = floats(arrays(plan(source)))
    assert len(found) == 101
    assert found.keys() == expected.keys()
    assert all(np.array_equal(found[name], expected[name]) for name in expected)


@pytest.mark.parametrize("quantised", [False, True])
def test_minilm_with_fused_attention_and_norms(quantised, tmp_path):
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    path, expected = str(tmp_path / "fused.onnx"), true_minilm()
    optimize_model(download("minilm"), "bert", 12, 384, opt_level=0).save_model_to_file(path)
    if quantised:
        quantize_dynamic(path, path, extra_options={"DefaultTensorType": 1})
    for level, role in itertools.product(range(6), ("weight", "bias")):
        names = [f"encoder.layer.{level}.attention.self.{part}.{role}" for part in ("query", "key", "value")]
        expected[f"Attention_{level}_qkv.{role}"] = np.concatenate([expected.pop(name) for name in names])
    found = arrays(plan(path))
    assert found.keys() == expected.keys()
    for name in expected:
        assert_close(found[name], expected[name], 0.01 * quantised)


def test_quantised_minilm_has_the_same_names():
    found, expected = floats(arrays(plan(download("minilm quantised")))), true_minilm()
    assert found.keys() == expected.keys()
    for name in expected:
        assert_close(found[name], expected[name], 0.01)


@pytest.mark.parametrize("layout", FRAMEWORKS)
@pytest.mark.parametrize("name", [*SHARED, "piper", "kokoro"])
def test_every_weight_is_accounted_for(name, layout):
    model, layers = converter.load(SHARED.get(name) or download(name)), {}
    if refusal := REFUSALS.get((name, layout)):
        with pytest.raises(ConversionError, match=refusal[0]) as refused:
            plan(model, layout)
        layers = dict.fromkeys(re.findall(r"\((\w+#\d+)\)", str(refused.value)), refusal[1])
    planned = plan(model, layout, config={"layers": layers} if layers else None)
    written = {source for entry in planned.entries.values() for source in entry.sources}
    assert written | planned.unwritten().keys() >= model.weights.keys()
    for tensor in planned.tensors.values():
        assert sum(map(len, tensor.blocks())) == tensor.nbytes


@pytest.mark.skipif(not SHARED, reason="the models are not at hand")
@pytest.mark.parametrize(
    ("name", "original", "tolerance"),
    [("ort_qdq", "ultraface", 0.01), ("ort_qoperator", "ultraface", 0.01), ("ort_nbits", "genai_llama", 0.1)],
)
def test_a_quantised_model_gives_its_originals_weights(name, original, tolerance):
    found, expected = arrays(plan(SHARED[name])), arrays(plan(SHARED[original]))
    assert found.keys() == expected.keys()
    for key in filter(lambda key: key.endswith(".weight"), expected):
        assert_close(found[key], expected[key], tolerance)

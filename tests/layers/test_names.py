import numpy as np
import pytest

from converter.layers.names import own_name
from tests.layers.graphs import arrays, plan


@pytest.mark.parametrize(
    ("alias", "module"),
    [
        ("encoder.0.fc.weight", "encoder.0.fc"),
        ("attention.in_proj_bias", "attention.in_proj_"),
        ("q_proj.MatMul.weight_Q4", "q_proj"),
        ("conv2d_3.w_0", "conv2d_3"),
        ("dense_1/kernel:0", "dense_1"),
        ("model/dense/MatMul/ReadVariableOp:0", "model.dense"),
        ("onnx::MatMul_135", None),
        ("val_39", None),
        ("683", None),
    ],
)
def test_the_module_behind_a_weights_name(alias, module):
    assert own_name(alias) == module


@pytest.mark.parametrize(
    ("name", "exporter"),
    [
        *(
            (name, "torchscript")
            for name in ("mlp", "unet", "vit", "stock_encoder", "encoder_decoder", "bilstm")
        ),
        *((name, "dynamo") for name in ("causal_decoder", "gru")),
    ],
)
def test_whole_architectures(name, exporter, tmp_path):
    pytest.importorskip("torch")
    from tests.zoo.export import export, randomised_source

    found, expected = (
        arrays(plan(export(name, exporter, False, tmp_path))),
        randomised_source(name).state_dict(),
    )
    assert sorted(found) == sorted(expected)
    assert all(np.array_equal(found[key], expected[key]) for key in expected)

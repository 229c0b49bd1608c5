"""Files that spell a layer in another way than the model does."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import nn
from torch.nn import functional as F

import converter
from tests.lockstep.small import IDS, Export
from tests.support.ports import IMAGES, TOKENS, Net


def test_a_1d_conv_as_a_2d_one():
    def spelled(m, x):
        return m.head(m.conv(x[:, :, None])[:, :, 0].relu())

    source = Net(spelled, conv=nn.Conv2d(5, 4, (1, 3)), head=nn.Conv1d(4, 2, 1))
    target = Net(lambda m, x: m.head(m.conv(x).relu()), conv=nn.Conv1d(5, 4, 3), head=nn.Conv1d(4, 2, 1))
    Export(source, TOKENS).into(target)
    assert torch.equal(target.conv.weight, source.conv.weight[:, :, 0])


def test_a_bias_behind_a_slice_that_keeps_everything():
    def spelled(m, x):
        return (m.conv(x[:, :, None])[:, :, :1].squeeze(2) + m.shift.bias[:, None]).relu()

    source = Net(spelled, conv=nn.Conv2d(5, 4, (1, 3), bias=False), shift=nn.Linear(1, 4))
    target = Net(lambda m, x: m.conv(x).relu(), conv=nn.Conv1d(5, 4, 3))
    match = Export(source, TOKENS).into(target)
    assert torch.equal(target.conv.bias, source.shift.bias)
    # A guess that only later values confirm fails where those are saturated.
    assert match.evidence["conv.bias"].startswith("it gets the input of")


def test_a_dilated_conv_as_a_plain_one_over_a_batch_of_phases():
    def spelled(m, x):
        phases = x.reshape(3, 4, 2, 4, 2).permute(2, 4, 0, 1, 3).reshape(4, 3, 4, 4)
        return m.conv(phases).reshape(2, 2, 5, 2, 2).permute(2, 3, 0, 4, 1).reshape(1, 5, 4, 4)

    target = Net(lambda m, x: m.conv(x), conv=nn.Conv2d(3, 5, 3, dilation=2))
    Export(Net(spelled, conv=nn.Conv2d(3, 5, 3)), IMAGES).exactly_into(target)


class Looped(nn.Module):
    def __init__(self):
        super().__init__()
        self.input, self.state = nn.Linear(6, 16), nn.Linear(4, 16, bias=False)

    def forward(self, x):
        h, c = torch.zeros(2, 4), torch.zeros(2, 4)
        for step in range(x.size(1)):
            i, f, g, o = (self.input(x[:, step]) + self.state(h)).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
        return h


@pytest.mark.parametrize("as_loop", [False, True])
def test_an_lstm_that_is_spelled_out(as_loop):
    export = Export(source := Looped(), TOKENS)
    if as_loop:
        export.write(torch.jit.script(source), dynamic_axes={"x": {1: "steps"}})
        assert "Loop" in {node.op_type for node in onnx.load_from_string(export.data).graph.node}
    target = Net(lambda m, x: m.lstm(x)[1][0][0], lstm=nn.LSTM(6, 4, batch_first=True))
    export.into(target)
    assert torch.equal(target.lstm.weight_hh_l0, source.state.weight)


def test_a_tied_table_whose_copies_were_quantised_apart(tmp_path):
    def net():
        return Net(
            lambda m, x: F.linear(m.mix(m.words(x)).tanh(), m.words.weight),
            words=nn.Embedding(40, 32),
            mix=nn.Linear(32, 32),
        )

    export, path = Export(net(), IDS), tmp_path / "quantised.onnx"
    quantize_dynamic(onnx.load_from_string(export.data), path, weight_type=QuantType.QInt8, reduce_range=True)
    converter.load_into(target := net(), path)
    step = export.source.words.weight.abs().max() / 63
    assert (target.words.weight - export.source.words.weight).abs().max() <= step
    session = onnxruntime.InferenceSession(path)
    (expected,) = session.run(None, {session.get_inputs()[0].name: IDS.numpy()})
    assert np.abs(target(IDS).detach().numpy() - expected).max() < 0.1 * np.abs(expected).max()


def test_a_gru_with_its_batch_first():
    def net():
        return Net(lambda m, x: m.gru(x)[0], gru=nn.GRU(6, 4, 2, batch_first=True, bidirectional=True))

    Export(net(), TOKENS).exactly_into(net())

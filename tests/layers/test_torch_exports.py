"""With no config, a PyTorch module's export gives that module's own state dict back."""

import pytest

from tests.layers.graphs import arrays, assert_close, export, load_into_torch, plan, randomised

torch = pytest.importorskip("torch")
nn = torch.nn

EXPORTS = {
    "opset 11": {"opset_version": 11},
    "opset 14": {"opset_version": 14, "do_constant_folding": False},
    "opset 17": {"opset_version": 17, "input_names": ["x"], "dynamic_axes": {"x": [0]}},
    "dynamo": {"dynamo": True},
    "dynamo 23": {"dynamo": True, "opset_version": 23},
}


class RmsNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class ChannelNorm(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(channels)), nn.Parameter(torch.zeros(channels))

    def forward(self, x):
        mean = x.mean(1, keepdim=True)
        x = (x - mean) / torch.sqrt((x - mean).pow(2).mean(1, keepdim=True) + 1e-6)
        return self.weight[:, None, None] * x + self.bias[:, None, None]


class Norms(nn.Module):
    KINDS = "batch_norm group_norm instance_norm layer_norm layer_norm layer_norm rms_norm"

    def __init__(self):
        super().__init__()
        self.norms = nn.Sequential(
            nn.BatchNorm2d(6),
            nn.GroupNorm(2, 6),
            nn.InstanceNorm2d(6, affine=True),
            ChannelNorm(6),
            nn.LayerNorm([4, 5]),
            nn.LayerNorm(5, bias=False),
            RmsNorm(5),
            nn.InstanceNorm2d(6),
            nn.GroupNorm(3, 6, affine=False),
            nn.LayerNorm(5, elementwise_affine=False),
            nn.BatchNorm2d(6, affine=False),
        )

    def forward(self, x):
        return self.norms(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.batch = nn.BatchNorm2d(6)
        self.act = nn.PReLU(6)
        self.conv = nn.Conv2d(6, 6, 1)
        self.group = nn.GroupNorm(2, 6)
        self.norm = nn.LayerNorm(5)
        self.linear = nn.Linear(5, 5)
        self.layer_scale = nn.Parameter(torch.ones(5))
        nn.init.zeros_(self.conv.bias)

    def forward(self, x):
        return x + self.layer_scale * self.linear(self.norm(self.group(self.conv(self.act(self.batch(x))))))


class Conv1D(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(5, 5)), nn.Parameter(torch.zeros(5))
        self.temperature = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return torch.addmm(self.bias, x.view(-1, 5), self.weight).view(x.shape) * self.temperature


class Reused(nn.Module):
    """Modules that are called twice, a custom one, and parameters outside any module."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.twice = nn.Conv2d(6, 6, 1), nn.LayerNorm(5), nn.Linear(5, 5, bias=False)
        self.flipped = Conv1D()
        self.projection = nn.Parameter(torch.ones(5, 5))
        self.filters = nn.Parameter(torch.ones(2, 6, 1, 1))

    def forward(self, x):
        for _ in range(2):
            x = self.twice(self.norm(self.conv(x)))
        return nn.functional.conv2d(self.flipped(x) @ self.projection, self.filters)


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 4, num_layers=2, bidirectional=True)
        self.gru = nn.GRU(8, 4, num_layers=3)
        self.attention = nn.MultiheadAttention(4, 2)
        self.cross = nn.MultiheadAttention(4, 2)
        self.narrow = nn.MultiheadAttention(4, 2, kdim=5, vdim=5)

    def forward(self, x):
        x = x[0]
        y = self.gru(self.lstm(x)[0])[0]
        z = self.attention(y, y, y)[0]
        return self.narrow(self.cross(z, y, y)[0], x, x)[0]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, x):
        return self.head(self.tokens((x > 0).long()))


def round_trip(module, options):
    torch.manual_seed(0)
    planned = plan(export(module, torch.randn(2, 6, 4, 5), **options))
    found = arrays(planned)
    expected = {name: tensor.numpy() for name, tensor in module.state_dict().items()}
    assert sorted(found) == sorted(expected)
    for name, array in expected.items():
        assert_close(found[name], array, 0)
    load_into_torch(module, planned)
    return planned


@pytest.mark.parametrize("exporter", EXPORTS)
def test_norms(exporter):
    layers = round_trip(randomised(Norms()), EXPORTS[exporter]).layers
    assert [layer.kind for layer in layers] == [*Norms.KINDS.split(), "batch_norm"]
    assert layers[1].attributes == {"epsilon": 1e-5, "groups": 2}
    assert layers[6].attributes == {"epsilon": 1e-6}


@pytest.mark.parametrize("exporter", EXPORTS)
def test_equal_weights_that_the_exporter_merged(exporter):
    round_trip(nn.Sequential(Block(), Block(), Block()), EXPORTS[exporter])


@pytest.mark.parametrize("exporter", ["opset 14", "opset 17", "dynamo"])
@pytest.mark.parametrize("module", [Reused, Sequences, Tied])
def test_own_names_and_values(module, exporter):
    round_trip(randomised(module()), EXPORTS[exporter])


@pytest.mark.parametrize("opset", [18, 23])
def test_stock_rms_norm(opset):
    module = randomised(nn.Sequential(nn.RMSNorm(5, eps=1e-4)))
    (layer,) = round_trip(module, {"dynamo": True, "opset_version": opset}).layers
    assert (layer.kind, layer.attributes["epsilon"]) == ("rms_norm", 1e-4)

"""Models that add noise where their file has none, and steps without weights that magnify rounding."""

import copy
import threading

import numpy as np
import pytest
import torch
from torch import nn, randn_like

import converter
from converter.graph import build_graph
from converter.proof import footprint
from converter.proof.inputs import Feed, Trial, fresh_feed
from converter.proof.reference import Reference
from tests.lockstep.small import Export
from tests.proof.ports import Function, from_text
from tests.support.ports import Net

FRAMES = (1, 4, 40)


class Vocoder(nn.Module):
    """A pitch, the sines of its running phase, and the spectrum of their mix. `fault` is one wrong step."""

    def __init__(self, fault=None, is_exported=False, size=20):
        super().__init__()
        self.fault, self.is_exported, self.size = fault, is_exported, size
        self.pitch = nn.Conv1d(4, 1, 3, padding=1)
        self.mix = nn.Linear(3, 1)
        self.source = nn.Conv1d(size + 2, 6, 1)
        self.head = nn.Conv1d(6, 2, 3)

    def usual(self, step, right, wrong):
        return wrong if self.fault == step else right

    def forward(self, x):
        pitch = 0.01 + 0.002 * self.pitch(x).tanh()
        steps = nn.functional.interpolate(pitch, scale_factor=10).transpose(1, 2) * torch.tensor([1.0, 2, 3])
        phase = (steps.cumsum(1) + 300) * self.usual("phase", 2 * torch.pi, 6.2833)
        sines = phase.sin() * self.usual("amplitude", 0.1, 0.102)
        if not self.is_exported:
            sines = sines + pitch.mean() * torch.randn_like(sines)
        wave = self.mix(sines).tanh().squeeze(2)
        window = torch.hann_window(self.size, periodic=self.usual("window", True, False))
        spectrum = torch.stft(wave, self.size, 5, window=window, return_complex=not self.is_exported)
        if self.is_exported:
            real, imaginary = spectrum[..., 0], spectrum[..., 1]
            size, angle = (real**2 + imaginary**2).sqrt(), torch.atan2(imaginary, real)
        else:
            size, angle = spectrum.abs(), spectrum.angle()
        features = torch.cat([size * self.usual("size", 1, 1.001), angle * self.usual("angle", 1, -1)], 1)
        hidden = nn.functional.leaky_relu(self.source(features), self.usual("slope", 0.1, 0.101))
        return self.head(hidden) * self.usual("gain", 1, 1.5)


@pytest.fixture(scope="module")
def voice():
    return Export(Vocoder(is_exported=True), FRAMES, opset_version=17)


def trained(voice, fault=None):
    model = Vocoder(fault)
    model.load_state_dict(voice.source.state_dict())
    return model


@pytest.mark.parametrize("size", [16, 20, 100])
def test_a_voice_is_ported_exactly_and_the_summary_says_how(size):
    export, target = (
        Export(Vocoder(is_exported=True, size=size), FRAMES, opset_version=17),
        Vocoder(size=size),
    )
    summary = str(converter.load_into(target, export.data))
    torch.testing.assert_close(target.state_dict(), export.source.state_dict(), atol=0, rtol=0)
    assert "zeros in their place" in summary
    assert "Compared in stretches" in summary and "'source'" in summary
    assert "in stretches, and not end to end" in summary


def test_no_verdict_claims_equal_outputs_after_a_proof_in_stretches(voice, tmp_path):
    ported = converter.convert(voice.data, like=Vocoder(), dry_run=True)
    refitted = converter.refit(voice.data, trained(voice), tmp_path / "new.onnx")
    for verdict in ported.summary()[-1], refitted.summary()[-1]:
        assert verdict.startswith("Proved in stretches") and "gives the outputs" not in verdict


@pytest.mark.parametrize("seed", range(8))
def test_a_right_voice_is_verified_though_its_output_is_another(voice, seed):
    result = converter.verify(voice.data, trained(voice), seed=seed)
    assert result and result.cuts[-1].name == "the input of 'source'"
    assert not converter.verify(voice.data, trained(voice), seed=seed, rtol=0.01)


@pytest.mark.parametrize("key", list(Vocoder().state_dict()))
def test_one_wrong_number_in_any_stretch_fails(voice, key):
    model = trained(voice)
    values = model.state_dict()[key].view(-1)
    values[values.abs().argmax()] *= 1.01
    result = converter.verify(voice.data, model)
    assert not result and not result.unstable


@pytest.mark.parametrize("fault", ["phase", "amplitude", "window", "size", "angle", "slope"])
def test_a_wrong_step_fails_and_is_refused(voice, fault):
    assert not converter.verify(voice.data, trained(voice, fault))
    if fault != "amplitude":  # The next kernel may make up for that.
        voice.refuses(Vocoder(fault), "Likely cause")


def test_a_wrong_stretch_is_named(voice):
    result = converter.verify(voice.data, trained(voice, "size"))
    assert result.divergence.path == "source" and "than rounding explains" in str(result)


def test_a_louder_output_is_told_by_its_factor():
    def build(gain):
        return Net(lambda self, x: self.a(x).sin() * gain, a=nn.Linear(6, 6))

    Export(build(1.5), (4, 6)).refuses(build(1), "is 1.5 times yours in 24 of 24 elements")


def test_sines_that_rounding_alone_decides_prove_nothing():
    def build():
        return Net(lambda self, x: self.b((self.a(x) * 3e5).sin()), a=nn.Linear(64, 64), b=nn.Linear(64, 6))

    export = Export(build(), (8, 64))
    wrong = copy.deepcopy(export.source)
    wrong.a.bias.data += 1e-6
    result = converter.verify(export.data, wrong, inputs=export.x.numpy())
    assert not result and result.unstable


@pytest.mark.parametrize(
    "noisy",
    [
        lambda mean, spread: mean + 0.5 * torch.randn_like(mean) * spread,
        lambda mean, spread: mean + spread * torch.empty(mean.shape).normal_(),
        lambda mean, spread: torch.normal(mean, spread.abs() + 1),
    ],
)
def test_weights_that_only_scale_the_absent_noise_are_not_guessed(noisy):
    def sampling(self, x):
        return self.out(noisy(self.mean(x), self.spread(x).exp()).tanh())

    layers = {"mean": nn.Linear(6, 6), "out": nn.Linear(6, 2)}
    export = Export(Net(lambda self, x: self.out(self.mean(x).tanh()), **layers), (3, 6))
    target = Net(sampling, mean=nn.Linear(6, 6), spread=nn.Linear(6, 6), out=nn.Linear(6, 2))
    export.refuses(target, r"--allow-missing 'spread\.\*'")
    match = converter.load_into(target, export.data, allow_missing=["spread.*"])
    assert sorted(match.kept) == ["spread.bias", "spread.weight"]
    assert torch.equal(target.mean.weight, export.source.mean.weight)


def test_dropout_that_stays_on_is_no_noise_to_switch_off():
    source = from_text("g (float[64] x) => (float[64] y) { y = Identity(x) }")
    assert not converter.verify(source, Function(lambda x: nn.functional.dropout(x, 0.5)))
    assert not converter.verify(source, Function(lambda x: x * torch.full_like(x, 0.5).bernoulli()))


class Imported(nn.Module):
    def forward(self, x):
        return x + randn_like(x)


def test_an_imported_name_gets_the_shared_noise_and_comes_back():
    source = from_text("g (float[9] x) => (float[9] y) { n = RandomNormalLike(x) y = Add(x, n) }")
    assert converter.verify(source, Imported())
    assert randn_like is torch.randn_like


@pytest.mark.parametrize(
    "toss",
    [lambda p: torch.bernoulli(p), lambda p: p.bernoulli(), lambda p: torch.empty_like(p).bernoulli_(p)],
)
def test_both_sides_toss_the_same_coins(toss):
    source = from_text("g (float[200] x) => (float[200] y) { p = Sigmoid(x) y = Bernoulli(p) }")
    assert converter.verify(source, Function(lambda x: toss(x.sigmoid())))
    assert not converter.verify(source, Function(lambda x: toss(x.sigmoid() * 0.8)))


def test_other_threads_and_later_calls_keep_their_randomness():
    drawn, kept = [], []

    def forward(x):
        kept.append(torch.randn)
        thread = threading.Thread(target=lambda: drawn.append(torch.randn(3)))
        thread.start()
        thread.join()
        return x

    assert converter.verify(
        from_text("g (float[9] x) => (float[9] y) { y = Identity(x) }"), Function(forward)
    )
    assert drawn[0].all() and kept[0](3).all()


def test_made_up_values_that_decide_a_length_are_kept_cheap(monkeypatch):
    text = """g (float[8] x) => (float[n] y) {
        a = Abs(x) s = ReduceMax<keepdims=0>(a) e = Mul(s, k) y = Range(zero, e, one)
    }"""
    numbers = {"k": 1000, "zero": 0, "one": 1}
    model = converter.load(from_text(text, **{name: np.array(n, "f4") for name, n in numbers.items()}))
    reference, first = Reference(model, build_graph(model)), Feed({"x": np.ones(8, "f4")}, {})

    def lengths():
        return [reference.run(fresh_feed(reference, Trial(), first, at).onnx)["y"].size for at in range(8)]

    assert max(lengths()) > 2000
    monkeypatch.setattr(footprint, "_MOST_ELEMENTS", 1800)
    assert max(lengths()) <= 1800


def test_a_sum_of_whole_durations_does_not_count_as_rounded():
    def stretch(self, x):
        ends = self.duration(x).exp().ceil().cumsum(0)
        held = (torch.arange(30) < ends).float().T @ x
        return nn.functional.layer_norm(self.out(held) + 1000, [64])

    export = Export(Net(stretch, duration=nn.Linear(2, 1), out=nn.Linear(2, 64)), (8, 2), opset_version=14)
    result = converter.verify(export.data, copy.deepcopy(export.source))
    assert result and result.outputs[0].relative_error > 1e-5

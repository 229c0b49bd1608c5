"""A refusal names the first place where the models part, in the user's words, and comes soon."""

import pytest
import torch
from torch import nn

import converter
from converter.lockstep.replay import Replay
from tests.lockstep.small import Export

IMAGES = (1, 3, 32, 32)


def convs(count):
    return [layer for _ in range(count) for layer in (nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU())]


@pytest.mark.parametrize("contrast", [1, 0.3, 0.1, 0.06, 0.01])
def test_a_shifted_pool_is_blamed_even_if_it_changes_little(contrast):
    def net(pool):
        return nn.Sequential(nn.Conv2d(3, 8, 1), pool, *convs(4))

    export = Export(net(nn.MaxPool2d(3, 2, ceil_mode=True)), IMAGES)
    export.source[0].weight.data *= contrast
    export.write(export.source)
    # The faintest difference gets past the search, and the proof finds it.
    blame = "after '0'.*applies MaxPool.*applies max_pool2d; .* pooling" + r"|pooling.*\) after '0'" * (
        contrast < 1
    )
    export.refuses(net(nn.MaxPool2d(3, 2, 1)), blame)


def test_another_activation_gets_no_advice_about_padding():
    def net(activation):
        return nn.Sequential(nn.Conv2d(3, 8, 1), activation, nn.MaxPool2d(2), nn.Conv2d(8, 8, 1))

    export = Export(net(nn.Tanh()), IMAGES)
    export.refuses(net(nn.PReLU()), "(?m)applies Tanh, and yours applies prelu$")
    export.refuses(net(nn.ReLU()), "(?m)applies Tanh, MaxPool.* yours applies relu, max_pool2d$")


class Tagger(nn.Module):
    def __init__(self, layers=2, batch_first=True):
        super().__init__()
        self.rnn = nn.LSTM(6, 5, layers, batch_first=batch_first, bidirectional=True)
        self.out = nn.Linear(10, 3)

    def forward(self, x):
        return self.out(self.rnn(x)[0])


def test_recurrent_mistakes_are_told_in_the_user_s_words():
    export = Export(Tagger(), (1, 7, 6))
    export.refuses(Tagger(layers=3), "more recurrent layers")
    export.refuses(Tagger(batch_first=False), "yours applies LSTM.*which axis is the batch")


def test_a_missing_flip_is_found_before_the_next_recurrent_layer():
    class Stack(nn.Module):
        def __init__(self, flips):
            super().__init__()
            self.first, self.second, self.out, self.flips = (
                nn.LSTM(6, 5),
                nn.LSTM(5, 5),
                nn.Linear(5, 3),
                flips,
            )

        def forward(self, x):
            x = self.first(x)[0]
            return self.out(self.second(x.flip(0) if self.flips else x)[0])

    Export(Stack(True), (7, 1, 6)).refuses(Stack(False), "in 'second'.*another order|after 'first'.*Slice")


def test_another_number_of_heads_is_suspected():
    def net(heads):
        return nn.Sequential(nn.TransformerEncoderLayer(8, heads, 16, batch_first=True))

    Export(net(2), (1, 5, 8)).refuses(net(4), "'0.self_attn.out_proj'.*number of heads")


def test_a_narrower_layer_is_blamed_and_not_the_next():
    def net(width):
        return nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 3))

    Export(net(8), (4, 6)).refuses(net(4), r"in '0' .*\[4, 6\].*\[8, 6\]")


def test_a_block_too_many_is_suspected():
    def net(count):
        return nn.Sequential(nn.Conv2d(3, 8, 1), *convs(count), nn.Conv2d(8, 16, 1, stride=2))

    Export(net(1), IMAGES).refuses(net(2), "'4'.*number of blocks")


@pytest.mark.parametrize("wrong", [[nn.Conv2d(8, 8, 1, stride=2)], [nn.Tanh(), nn.Conv2d(8, 8, 1)]])
def test_layers_that_are_known_to_be_right_are_not_tried_again(wrong, monkeypatch):
    def products(depth):
        def net(*end):
            return nn.Sequential(nn.Conv2d(3, 8, 1), *convs(depth), *end, nn.AdaptiveAvgPool2d(1))

        export, calls, apply = Export(net(nn.Conv2d(8, 8, 1)), IMAGES), [], Replay.apply
        with monkeypatch.context() as patch, pytest.raises(converter.MatchError):
            patch.setattr(Replay, "apply", lambda *given: calls.append(1) or apply(*given))
            torch.manual_seed(0)
            converter.load_into(net(*wrong), export.data)
        return len(calls)

    assert products(8) < 1.5 * products(1) + 20

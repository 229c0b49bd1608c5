"""The work grows no faster than the graph. It is counted in lines run, which other processes do not sway."""

import gc
import sys

import numpy as np
import pytest
import torch

import converter
from tests.generation.generated import generated
from tests.generation.graphs import Graph


def lines_run(job):
    count, earlier = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        job()
    finally:
        sys.settrace(earlier)
    return count


def chain(g, x, weights):
    for weight in weights:
        x = g.Tanh(g.MatMul(x, weight))
    return x


def side_by_side(g, x, weights):
    return g.Concat(*(g.Tanh(g.MatMul(x, weight)) for weight in weights), axis=1)


def branches(g, x, weights):
    for at, weight in enumerate(weights):
        yes, no = Graph(f"yes{at}_"), Graph(f"no{at}_")
        is_long = g.Greater(g.Gather(g.Shape(x), 0), at)
        x = g.If(is_long, then_branch=yes.proto(yes.MatMul(x, weight)), else_branch=no.proto(no.Sin(x)))
    return x


def one_bias(g, x, weights):
    zeros = g.constant(np.zeros(4), "bias")
    for weight in weights:
        x = g.Tanh(g.Gemm(x, weight, zeros))
    return x


def model_of(form, layers):
    g, weights = Graph(), np.random.default_rng(0).normal(size=(layers, 4, 4)) / 4
    return g.model(form(g, g.input("x", ["length", 4]), weights)).SerializeToString()


@pytest.mark.parametrize("form", [chain, side_by_side, branches])
def test_generating(form, tmp_path):
    def work(layers):
        model = model_of(form, layers)
        return lines_run(
            lambda: converter.generate(model, tmp_path, layout="pytorch", proof=False, force=True)
        )

    _, small, middle, large = map(work, (3, 20, 40, 80))
    assert large - middle < 2.02 * (middle - small)
    assert gc.isenabled()


@pytest.mark.parametrize("form", [chain, side_by_side, one_bias])
def test_refitting_what_was_generated(form, rng, tmp_path):
    def work(layers):
        source = model_of(form, layers)
        model = generated(source, tmp_path, "pytorch", proof=False)[1]["load"]()
        for parameter in model.parameters():
            parameter.data += torch.from_numpy(rng.uniform(0, 0.01, parameter.shape))
        return lines_run(lambda: converter.refit(source, model, tmp_path / "new.onnx", force=True))

    _, small, middle, large = map(work, (3, 20, 40, 80))
    assert large - middle < 2.05 * (middle - small)

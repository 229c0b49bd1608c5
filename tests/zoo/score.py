"""Ports the zoo with no config, and scores the ports. `python -m tests.zoo.score` prints the table."""

import tempfile
from itertools import product
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import converter

from . import ARCHITECTURES
from .export import EXPORTERS, export, randomised_source

CASES = list(product(("live", "template"), (False, True), EXPORTERS))


def save_template(model, path):
    save_file({key: value.clone() for key, value in model.state_dict().items()}, path)
    return path


def agrees(name, target):
    inputs = ARCHITECTURES[name].inputs()
    with torch.no_grad():
        expected = randomised_source(name)(*inputs)
        return bool((target(*inputs) - expected).abs().max() <= 1e-4 * expected.abs().max())


def outcome(name, way, stripped, exporter, folder, target=None):
    """One of "right", "refused" and "WRONG"."""
    model = export(name, exporter, stripped, folder)
    target = target or ARCHITECTURES[name].target()
    try:
        if way == "live":
            converter.load_into(target, model)
        else:
            template, ported = folder / f"{name}.safetensors", folder / f"{name}-ported.safetensors"
            converter.convert(model, ported, like=save_template(target, template), force=True)
            target.load_state_dict(load_file(ported))
    except converter.MatchError:
        return "refused"
    return "right" if agrees(name, target) else "WRONG"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print("| Architecture | Live, named | Live, stripped | Template, named | Template, stripped |")
        print("|---|---|---|---|---|")
        for architecture in ARCHITECTURES:
            found = [outcome(architecture, *case, Path(scratch)) for case in CASES]
            cells = (", ".join(dict.fromkeys(found[at : at + 2])) for at in range(0, len(found), 2))
            print(f"| {architecture} | {' | '.join(cells)} |")

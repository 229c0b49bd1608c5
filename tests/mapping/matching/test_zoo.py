"""No wrong port, on architectures whose targets are named, nested and ordered differently."""

import random
import re

import pytest
from safetensors.torch import load_file, save_file

import converter
from tests.zoo import ARCHITECTURES
from tests.zoo.export import export
from tests.zoo.score import CASES, agrees, outcome, save_template

# Its template tells equal layers apart only as `conv_a` and `conv_b`, and the alphabet is no evidence.
TIED = "preactivation"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("zoo")


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_ports_without_a_hint(name, folder):
    found = {case: outcome(name, *case, folder) for case in CASES}
    assert found == {case: "refused" if (name, case[0]) == (TIED, "template") else "right" for case in CASES}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_meaningless_words_in_a_template_never_give_a_wrong_port(name, folder, tmp_path):
    """Each word of the target's names is replaced, at random, by nonsense. Numbers and nesting stay."""
    model = export(name, "torchscript", True, folder)
    state = ARCHITECTURES[name].target().state_dict()
    for seed in range(6):
        rng = random.Random(seed)
        nonsense = {}

        def disguised(word, rng=rng, nonsense=nonsense):
            made_up = "".join(rng.choices("bcdfgjlmnprstxz", k=7))
            return nonsense.setdefault(word[0], made_up if rng.random() < 0.6 else word[0])

        keys = {}
        for key in state:
            module, dot, parameter = key.rpartition(".")
            keys[key] = re.sub(r"(?<!\d)[a-z]+", disguised, module) + dot + parameter
        save_file({keys[key]: value.clone() for key, value in state.items()}, tmp_path / "like.safetensors")
        try:
            converter.convert(
                model, tmp_path / "out.safetensors", like=tmp_path / "like.safetensors", force=True
            )
        except converter.MatchError:
            continue
        ported, target = load_file(tmp_path / "out.safetensors"), ARCHITECTURES[name].target()
        target.load_state_dict({key: ported[keys[key]] for key in state})
        assert agrees(name, target), sorted(keys.values())


def test_the_lines_printed_for_a_tie_settle_it(folder, tmp_path):
    model, target = export(TIED, "dynamo", True, folder), ARCHITECTURES[TIED].target()
    template = save_template(target, tmp_path / "like.safetensors")
    with pytest.raises(converter.MatchError, match="more than one way") as caught:
        converter.match(model, template)
    (tmp_path / "hints.yaml").write_text(str(caught.value).partition("\n")[2])
    converter.convert(model, tmp_path / "out.safetensors", like=template, config=tmp_path / "hints.yaml")
    target.load_state_dict(load_file(tmp_path / "out.safetensors"))
    assert agrees(TIED, target)


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != TIED])
def test_the_written_config_gives_the_same_file(name, folder, tmp_path):
    model = export(name, "torchscript", True, folder)
    template = save_template(ARCHITECTURES[name].target(), tmp_path / "like.safetensors")
    converter.match(model, template, tmp_path / "port.yaml")
    ways = [
        {"like": template},
        {"config": tmp_path / "port.yaml"},
        {"like": template, "config": tmp_path / "port.yaml"},
    ]
    written = set()
    for options in ways:
        converter.convert(model, tmp_path / "out.safetensors", force=True, **options)
        written.add((tmp_path / "out.safetensors").read_bytes())
    assert len(written) == 1

"""Several ONNX files fill one model of the user's own."""

import copy
import json

import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from safetensors import safe_open
from torch import nn

import converter
from converter.cli import main
from tests.support.exports import export


class Coder(nn.Module):
    """Both halves use `shared`."""

    def __init__(self):
        super().__init__()
        shared = nn.Linear(12, 12)
        self.encoder = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), shared)
        self.decoder = nn.Sequential(shared, nn.ReLU(), nn.Linear(12, 5))

    def forward(self, x):
        return self.decoder(self.encoder(x))

    def save_everything(self, x):
        raise SystemExit("only methods that compute are tried")


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.passage = (nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4)) for _ in "qp")


def exported(part, width, path, name="x"):
    return export(part, lambda **x: {"y": part(*x.values())}, {name: torch.randn(3, width)}, path)


def assert_equal(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), atol=0, rtol=0)


@pytest.fixture
def coder(tmp_path):
    torch.manual_seed(0)
    model = Coder()
    return model, [
        exported(model.encoder, 6, tmp_path / "a.onnx"),
        exported(model.decoder, 12, tmp_path / "b.onnx", "z"),
    ]


@pytest.mark.parametrize("step", [1, -1])
def test_each_file_finds_its_member(coder, step):
    model, files = coder
    found = converter.load_into(target := Coder(), files[::step], inputs={"z": torch.randn(3, 12).numpy()})
    assert_equal(target, model)
    assert "b.onnx was proved against Coder.decoder" in str(found)
    assert "another file holds it too" in str(found)


def test_the_command_writes_one_file(coder, tmp_path, capsys):
    model, files = coder
    arguments = ["convert", *files, "--like", f"{__file__}:Coder", "-o", f"{tmp_path}/out.safetensors"]
    assert main([*arguments, "--dry-run"]) == 0
    assert "b.onnx:model.2.bias float32[5] → decoder.2.bias" in capsys.readouterr().out
    assert main(arguments) == 0
    with safe_open(tmp_path / "out.safetensors", "pt") as file:
        assert [each["file"] for each in json.loads(file.metadata()["weightport.sources"])] == [
            "a.onnx",
            "b.onnx",
        ]
        assert all(torch.equal(file.get_tensor(name), tensor) for name, tensor in model.state_dict().items())


def test_files_that_disagree_leave_the_target_alone(coder, tmp_path):
    model, (first, _) = coder
    model.decoder[0].weight.data[3, 4] += 1e-3
    second = exported(model.decoder, 12, tmp_path / "other.onnx")
    before = copy.deepcopy(target := Coder())
    with pytest.raises(
        converter.MatchError, match=r"a\.onnx and .*other\.onnx disagree on 'encoder\.2\.weight'"
    ):
        converter.load_into(target, [first, second])
    assert_equal(target, before)


def test_a_quantised_copy_gives_way_to_the_exact_one(coder, tmp_path):
    model, (first, second) = coder
    quantize_dynamic(first, tmp_path / "rough.onnx")
    target = Coder()
    assert converter.load_into(target, [tmp_path / "rough.onnx", second]).proved
    assert_equal(target.decoder, model.decoder)
    assert 0 < (target.encoder[0].weight - model.encoder[0].weight).abs().max() < 0.005


def test_a_member_that_no_file_holds_needs_the_flag(coder):
    model, files = coder
    target = Coder()
    target.critic = nn.Linear(5, 1)
    before = copy.deepcopy(target)
    with pytest.raises(converter.MatchError, match=r"--allow-missing 'critic\.\*'"):
        converter.load_into(target, files)
    assert_equal(target, before)
    converter.load_into(target, files, allow_missing=["critic"])
    assert_equal(target.critic, before.critic)
    assert_equal(target.decoder, model.decoder)


def test_a_file_of_another_model_leaves_the_target_alone(coder, tmp_path):
    other = exported(
        nn.Sequential(nn.Linear(12, 12), nn.Sigmoid(), nn.Linear(12, 5)), 12, tmp_path / "c.onnx"
    )
    before = copy.deepcopy(target := Coder())
    with pytest.raises(converter.MatchError, match=r"c\.onnx and Coder\.decoder"):
        converter.load_into(target, [coder[1][0], other])
    assert_equal(target, before)


def test_towers_of_one_design_go_by_the_names_of_their_files(tmp_path):
    model = Towers()
    unnamed = [
        exported(tower, 6, tmp_path / name) for tower, name in zip(model.children(), ("a.onnx", "b.onnx"))
    ]
    with pytest.raises(converter.MatchError, match="equally well"):
        converter.load_into(Towers(), unnamed)
    files = [
        exported(getattr(model, name), 6, tmp_path / f"{name}_model.onnx") for name in ("passage", "query")
    ]
    converter.load_into(target := Towers(), files)
    assert_equal(target, model)


def test_what_takes_one_file_says_so(coder, tmp_path):
    model, files = coder
    torch.save(model.state_dict(), tmp_path / "template.pt")
    for message, call in {
        "which --like names": lambda: converter.convert(files, dry_run=True),
        "takes one ONNX file": lambda: converter.convert(files, like=tmp_path / "template.pt", dry_run=True),
        "describes one ONNX file": lambda: converter.match(files, Coder()),
        "leave out --no-proof": lambda: converter.load_into(Coder(), files, proof=False),
        "no file has the input 'w'": lambda: converter.load_into(Coder(), files, shapes={"w": (1,)}),
        "is empty": lambda: converter.load_into(Coder(), []),
    }.items():
        with pytest.raises(converter.ConfigError, match=message):
            call()


@pytest.mark.parametrize("framework", ["mlx.nn", "flax.nnx"])
def test_members_and_methods_in_other_frameworks(framework, tmp_path):
    library = pytest.importorskip(framework)
    options = {"rngs": library.Rngs(0)} if framework == "flax.nnx" else {}

    class Halves(library.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = library.Linear(6, 4, **options), library.Linear(4, 3, **options)

        def decode(self, z):
            return library.relu(self.head(z))

    first, second = nn.Linear(6, 4), nn.Sequential(nn.Linear(4, 3), nn.ReLU())
    files = [exported(first, 6, tmp_path / "a.onnx"), exported(second, 4, tmp_path / "b.onnx")]
    found = converter.load_into(target := Halves(), files)
    assert "proved against Halves.decode" in str(found)
    assert target.encoder.bias[...].tolist() == first.bias.tolist()
    assert target.head.bias[...].tolist() == second[0].bias.tolist()

"""PyTorch's own files, and a folder with one safetensors file."""

import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import converter
from converter.checkpoints import open_checkpoint
from tests.support.exports import export


class Planted:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("is_zip", [True, False])
def test_every_tensor_is_read_as_it_was_saved(tmp_path, is_zip):
    grid = torch.randn(4, 6)
    state = {"turned": grid.T, "column": grid[:, 1], "half": grid.bfloat16(), "count": torch.tensor(3)}
    state |= {"flags": grid > 0, "none": grid[:0], "trainable": nn.Parameter(grid)}
    torch.save({"epoch": 1, "state_dict": state}, tmp_path / "a.pth", _use_new_zipfile_serialization=is_zip)
    save_file(
        {name: each.detach().contiguous().clone() for name, each in state.items()},
        tmp_path / "model.safetensors",
    )
    found, wanted = open_checkpoint(tmp_path / "a.pth").tensors, open_checkpoint(tmp_path).tensors
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert (found[name].shape, found[name].dtype) == (tensor.shape, tensor.dtype)
        assert found[name].raw().tobytes() == tensor.raw().tobytes()


def test_a_state_dict_is_a_template_and_weights(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 2))

    model = build()
    file = export(model, lambda x: {"y": model(x)}, {"x": torch.randn(2, 4)}, tmp_path / "model.onnx")
    torch.save(build().state_dict(), tmp_path / "untrained.pt")
    torch.save(model.state_dict(), tmp_path / "trained.pt")
    converter.convert(file, tmp_path / "out/model.safetensors", like=tmp_path / "untrained.pt")
    assert torch.equal(load_file(tmp_path / "out/model.safetensors")["2.weight"], model[2].weight)
    assert converter.verify(file, build(), tmp_path / "trained.pt")
    assert converter.verify(file, build(), tmp_path / "out")
    assert not converter.verify(file, build(), tmp_path / "untrained.pt")


def test_anything_else_is_refused_and_never_run(tmp_path):
    path = tmp_path / "a.pt"
    for content in ({"w": Planted(tmp_path / "ran")}, nn.Linear(1, 1), [torch.ones(1)], {"w": 1}):
        torch.save(content, path)
        with pytest.raises(converter.ModelError, match=r"a\.pt: .*model\.state_dict"):
            open_checkpoint(path)
    assert not (tmp_path / "ran").exists()
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(converter.ModelError, match="damaged or truncated"):
        open_checkpoint(path)

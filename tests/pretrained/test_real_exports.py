"""The manual's commands on other people's exports. Those from the Hub are skipped if it is out of reach."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from safetensors.torch import load_file

import converter
from converter.cli import main
from tests.support.downloads import downloaded
from tests.support.models import SHARED_MODELS

DOCS = Path(__file__).parents[2] / "docs"
GENAI = [path for path in SHARED_MODELS if path.parent.name == "genai_llama" or path.stem == "ort_nbits"]


def run_the_command_of(page):
    """Gives the paths of its ONNX files."""
    (line,) = re.findall(r"^weightport (.*hf://.*)", (DOCS / page).read_text(encoding="utf-8"), re.MULTILINE)
    arguments = shlex.split(line)
    downloaded(f"{arguments[arguments.index('--like') + 1]}/config.json")
    files = [downloaded(word) for word in arguments if word.endswith(".onnx")]
    assert main(arguments) == 0
    return files


def test_minilm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (file,) = run_the_command_of("huggingface.md")
    model, report = transformers.AutoModel.from_pretrained("minilm", output_loading_info=True)
    assert sorted(report["missing_keys"]) == ["pooler.dense.bias", "pooler.dense.weight"]
    ids = np.array([[101, 7592, 2088, 102]])
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.array([[0, 0, 1, 1]])}
    (wanted,) = onnxruntime.InferenceSession(file).run(None, feed)
    found = model(**{name: torch.from_numpy(array) for name, array in feed.items()}).last_hidden_state
    np.testing.assert_allclose(found.detach(), wanted, atol=2e-5)


def test_whisper(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    published = load_file(downloaded("hf://openai/whisper-tiny/model.safetensors"))
    run_the_command_of("several-files.md")
    _, report = transformers.WhisperForConditionalGeneration.from_pretrained(
        "whisper", output_loading_info=True
    )
    assert not any(report.values())
    torch.testing.assert_close(load_file("whisper/model.safetensors"), published, atol=1e-6, rtol=0)


@pytest.mark.parametrize("file", GENAI, ids=lambda path: path.stem)
def test_fused_and_four_bit_decoders(file, tmp_path):
    (config,) = re.findall(
        r"```json\n(.*?)```", (DOCS / "decoders.md").read_text(encoding="utf-8"), re.DOTALL
    )
    (tmp_path / "config.json").write_text(config)
    converter.convert(file, tmp_path / "llama", like=tmp_path)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "llama", output_loading_info=True
    )
    assert not any(report.values())
    ids, empty = np.array([[1, 450, 4996, 17354]]), np.zeros((1, 1, 0, 16), np.float16)
    session = onnxruntime.InferenceSession(file)
    feed = {value.name: empty for value in session.get_inputs()}
    feed |= {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(4)[None]}
    (wanted,) = session.run(["logits"], feed)
    np.testing.assert_allclose(model(torch.from_numpy(ids)).logits.detach(), wanted, atol=2e-3)

import hashlib
import os
import shutil
import subprocess
import sys
import threading
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import numpy as np
import onnx
import pytest

import converter
from converter import MissingExtraError, ModelError
from tests.batches.samples import assert_holds, save_model, tree

huggingface_hub = pytest.importorskip("huggingface_hub")


class Hub(BaseHTTPRequestHandler):
    """Serves the repository me/zoo. Each revision is a folder, and `server.commits` maps names to them."""

    def do_HEAD(self):
        _, owner, repo, _, revision, name = self.path.split("/", 5)
        self.server.requests.append(name := unquote(name))
        commit = self.server.commits.get(unquote(revision), revision)
        path = self.server.root / commit / name
        checks = {
            "RepoNotFound": (owner, repo) == ("me", "zoo"),
            "RevisionNotFound": (self.server.root / commit).is_dir(),
            "EntryNotFound": path.is_file(),
        }
        error = next((code for code, passed in checks.items() if not passed), None)
        data = b"" if error else path.read_bytes()
        self.send_response(404 if error else 200)
        self.send_header(*(("X-Error-Code", error) if error else ("X-Repo-Commit", commit)))
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.commits, server.requests = tmp_path / "hub", {}, []
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }

        def publish(branch, seed):
            server.commits[branch] = commit = f"{seed:040}"
            server.model = server.root / commit / "onnx/model.onnx"
            return save_model(server.model, seed, save_as_external_data=True, location="model data")

        def run(*words):
            command = [sys.executable, "-m", "converter", *words]
            return subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)

        server.publish, server.run = publish, run
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_external_data_comes_from_the_models_revision(hub, tmp_path):
    versions = {"zoo": hub.publish("main", 1), "zoo@refs%2Fpr%2F1": hub.publish("refs/pr/1", 2)}
    versions["zoo@refs/pr/1"] = versions["zoo@refs%2Fpr%2F1"]
    for repo, weights in [*versions.items()] * 2:
        done = hub.run("convert", f"hf://me/{repo}/onnx/model.onnx", "-o", "m.safetensors", "--force")
        assert done.returncode == 0, done.stderr
        assert_holds(tmp_path / "m.safetensors", weights)


def test_a_cache_with_a_shared_blob_store_is_read(hub, tmp_path):
    """Newer clients keep large files in blobs/XX/, outside the repository's own folder."""
    weights = hub.publish("main", 1)
    hub.run("convert", "hf://me/zoo/onnx/model.onnx", "--dry-run")
    blobs = list(tmp_path.glob("home/hub/models--me--zoo/blobs/*"))
    if not blobs:
        pytest.skip("this system has no links")
    for blob in blobs:
        (shared := tmp_path / "home/hub/blobs" / blob.name[:2]).mkdir(parents=True, exist_ok=True)
        blob.symlink_to(os.path.relpath(blob.rename(shared / blob.name), blob.parent))
    (tmp_path / "home/hub/blobs/.huggingface-shared-blobs").write_text("1")
    done = hub.run("convert", "hf://me/zoo/onnx/model.onnx", "-o", "m.safetensors")
    assert done.returncode == 0, done.stderr
    assert_holds(tmp_path / "m.safetensors", weights)


def test_a_batch_follows_the_branch(hub, tmp_path):
    publish_once = cache(lambda seed: hub.publish("main", seed))
    for seed, outcome in [(1, "1 converted"), (1, "1 skipped"), (2, "1 converted")]:
        weights = publish_once(seed)
        assert outcome in hub.run("batch", "hf://me/zoo/onnx/model.onnx", "-o", "out").stdout
        assert tree(tmp_path / "out") == ["me/zoo/onnx/model.safetensors"]
        assert_holds(tmp_path / "out/me/zoo/onnx/model.safetensors", weights)


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("me/other/m.onnx", "no repository me/other"),
        ("me/zoo@v9/m.onnx", "no revision 'v9'"),
        ("me/zoo/m.onnx", "no file 'm.onnx'"),
        ("me/zoo/onnx/model.onnx", "no file 'onnx/model data'"),
    ],
)
def test_what_is_missing_is_named(hub, address, message):
    hub.publish("main", 1)
    hub.model.with_name("model data").unlink()
    done = hub.run("convert", f"hf://{address}", "--dry-run")
    assert done.returncode == 1
    assert f"error: hf://{address}: " in done.stderr and message in done.stderr


@pytest.mark.parametrize("location", ["../../other", "/other", "..\\..\\other"])
def test_external_data_cannot_leave_the_repository(hub, location):
    hub.publish("main", 1)
    model = onnx.load(hub.model, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    hub.model.write_bytes(model.SerializeToString())
    assert (
        "outside the model's folder" in hub.run("convert", "hf://me/zoo/onnx/model.onnx", "--dry-run").stderr
    )
    assert {*hub.requests} == {"onnx/model.onnx"}


@pytest.mark.parametrize("address", ["me", "me/zoo", "me/zoo/", "me/zoo@/m.onnx", "me/zoo/../m.onnx"])
def test_a_malformed_address_shows_the_form(address):
    with pytest.raises(ModelError, match="expected hf://owner/repo/path"):
        converter.load(f"hf://{address}")


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(MissingExtraError, match=r"weightport\[hub\]"):
        converter.load("hf://me/zoo/m.onnx")


def test_transformers_loads_a_sharded_minilm(tmp_path):
    transformers, torch, onnxruntime = map(pytest.importorskip, ["transformers", "torch", "onnxruntime"])
    try:
        config = huggingface_hub.hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "config.json")
        source = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except Exception as error:
        pytest.skip(f"the hub is unreachable: {error}")
    shutil.copy(config, tmp_path / "config.json")
    done = converter.convert(
        "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx",
        tmp_path / "model.safetensors",
        layout="pytorch",
        max_shard_size="30MB",
    )
    assert len(done.files) > 2
    model, report = transformers.AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert {*report["missing_keys"]} == {"pooler.dense.weight", "pooler.dense.bias"}
    assert not report["unexpected_keys"] and not report["mismatched_keys"]
    ids = np.random.default_rng(0).integers(1000, 20000, (2, 12))
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    [expected] = onnxruntime.InferenceSession(source).run(["last_hidden_state"], feed)
    with torch.no_grad():
        actual = model(**{name: torch.from_numpy(array) for name, array in feed.items()}).last_hidden_state
    np.testing.assert_allclose(actual, expected, atol=1e-4)

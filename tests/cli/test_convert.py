import os
import struct
from contextlib import suppress

import numpy as np
import pytest

from converter.cli import main
from tests.support import command
from tests.support.models import NUMERIC_TYPES, assert_identical, external_tensor, save_model
from tests.support.outputs import read_arrays

ARRAYS = {"w": np.arange(6, dtype=np.float32).reshape(2, 3)}


@pytest.fixture
def source(tmp_path):
    return save_model(tmp_path / "m.onnx", ARRAYS)


@pytest.fixture
def convert(capsys):
    return lambda *arguments: (main(["convert", *map(str, arguments)]), *capsys.readouterr())


def test_paths_with_spaces_and_accents(convert, suffix, tmp_path):
    (folder := tmp_path / "mes modèles [1]").mkdir()
    (folder / "données 1").write_bytes(ARRAYS["w"].tobytes())
    source = save_model(folder / "né.onnx", [external_tensor(ARRAYS["w"], "w", "données 1")])
    status, out, err = convert(source, "-o", output := folder / "à part" / f"été {suffix}")
    assert (status, err) == (0, "")
    assert out.startswith(f"Wrote 1 tensor (24 B) to {output}")
    assert_identical(read_arrays(output), ARRAYS)


def test_the_summary_tells_of_widening_and_escapes(convert, tmp_path):
    source = save_model(tmp_path / "m.onnx", {"/w": np.ones(2, NUMERIC_TYPES["bfloat16"])})
    _, out, _ = convert(source, "-o", tmp_path / "out.npz")
    assert "from bfloat16 to float32" in out and "Escaped 1 name" in out
    assert convert(source, "-o", tmp_path / "out.npz", "--force", "-q") == (0, "", "")


def test_dry_run(convert, source, tmp_path):
    (config := tmp_path / "c.yaml").write_text("rules: [{from: w, to: k, ops: [transpose]}]")
    status, out, _ = convert(source, "-c", config, "--dtype", "fp16", "--dry-run")
    assert status == 0
    assert "w float32[2, 3] → k float16[3, 2]  (transpose; cast to float16)" in out


def test_a_bad_input_exits_1(convert, source, tmp_path):
    source.write_bytes(b"")
    assert convert(source, "-o", tmp_path / "out.h5") == (
        1,
        "",
        f"error: {source}: the file is empty (0 bytes)\n",
    )
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    "flags", [[], ["--dry-run", "--dtype", "int8"], ["--dry-run", "--max-shard-size", "big"]]
)
def test_bad_usage_exits_2(convert, source, flags):
    with pytest.raises(SystemExit) as caught:
        convert(source, *flags)
    assert caught.value.code == 2


def test_names_cannot_drive_the_terminal(convert, tmp_path):
    source = save_model(tmp_path / "m.onnx", {"\x1b]0;a\x07\x9b\r": np.full(2, 1e9)})
    for flags in (["--dry-run"], ["--dtype", "float16", "-o", tmp_path / "out.npz"]):
        _, out, err = convert(source, *flags)
        assert "\\x1b" in out + err and (out + err).replace("\n", "").isprintable()


@command.posix_only
@pytest.mark.parametrize("count", [1, 2000])
def test_a_closed_pipe_ends_quietly_and_keeps_the_status(count, tmp_path):
    source = save_model(tmp_path / "m.onnx", {f"w{n}": 1.0 for n in range(count)})
    reading, writing = os.pipe()
    os.close(reading)
    result = command.run("convert", source, "--dry-run", stdout=writing)
    failed = command.run("convert", tmp_path / "absent", "--dry-run", stdout=writing, stderr=writing)
    os.close(writing)
    assert (result.returncode, result.stderr, failed.returncode) == (0, "", 1)


@command.posix_only
def test_no_standard_streams_at_all(source, tmp_path):
    result = command.run(
        "convert", source, "-o", tmp_path / "out.npz", before="sys.stdout = sys.stderr = None"
    )
    assert result.returncode == 0
    assert_identical(read_arrays(tmp_path / "out.npz"), ARRAYS)


@command.posix_only
@pytest.mark.parametrize("columns", [80, 0])
@pytest.mark.parametrize("quiet", [False, True])
def test_progress_bar_on_a_terminal(source, tmp_path, quiet, columns):
    import fcntl
    import termios

    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", columns // 3, columns, 0, 0))
    environment = os.environ | {"TQDM_MININTERVAL": "0"}
    arguments = ["convert", source, "-o", tmp_path / "out.npz", *["-q"] * quiet]
    process = command.start(*arguments, stderr=terminal, env=environment)
    os.close(terminal)
    shown = b""
    with suppress(OSError):  # Linux's way to say that the other end has closed.
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    assert command.finish(process).returncode == 0
    assert (
        shown == b"" if quiet else all(part in shown for part in (b"100%", b"24.0/24.0", b"<00:00", b"B/s"))
    )


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_a_plain_copy_imports_nothing_heavy(source, suffix, tmp_path):
    result = command.run(
        "convert", source, "-q", "-o", tmp_path / f"out{suffix}", after="print(*sys.modules)"
    )
    heavy = {
        "numpy",
        "yaml",
        "h5py",
        "tqdm",
        "onnx",
        "ml_dtypes",
        "dataclasses",
        "logging",
        "importlib.metadata",
    }
    assert "converter.pipeline.run" in result.stdout.split()
    assert not heavy & set(result.stdout.split())

import errno
import itertools
import json
import os
import shutil

import numpy as np
import pytest

import converter
from converter.pipeline import shards
from tests.support.models import assert_identical, model_bytes
from tests.support.outputs import read_arrays, read_file, snapshot

# Shard sizes for one, two and four files.
ONE, TWO, FOUR = None, 16, 8


def version(number):
    return {name: np.array([float(number)]) for name in "abcd"}


def write(output, number, size):
    return converter.convert(model_bytes(version(number)), output, max_shard_size=size, force=True).files


def test_names_and_index(suffix, tmp_path):
    arrays = {name: np.ones(size, np.uint8) for name, size in zip("abcd", (4, 6, 30, 1))}
    converter.convert(model_bytes(arrays), output := tmp_path / f"model{suffix}", max_shard_size=10)
    places = {name: f"model-0000{n}-of-00003{suffix}" for name, n in zip("abcd", (1, 1, 2, 3))}
    index = json.loads((tmp_path / f"model{suffix}.index.json").read_text())
    assert index == {"metadata": {"total_size": 41}, "weight_map": places}
    assert_identical(read_arrays(output), arrays)


def test_a_single_shard_has_no_index(tmp_path):
    write(tmp_path / "model.npz", 1, "1GB")
    assert list(snapshot(tmp_path)) == ["model.npz"]


def test_other_outputs_in_the_folder_are_left_alone(tmp_path):
    for name in ("previous-model.npz", "model-2.npz", "old.model.npz", "model.h5"):
        write(tmp_path / name, 1, TWO)
    others = snapshot(tmp_path)
    for size in (TWO, TWO, FOUR, ONE):
        write(tmp_path / "model.npz", 2, size)
    (tmp_path / "model.npz").unlink()
    assert snapshot(tmp_path) == others


def states_while(action, folder, copies):
    """A copy of the folder before each change to it: what a kill at that moment would leave."""
    states = []

    def recorded(change):
        def step(*arguments, **options):
            states.append(shutil.copytree(folder, copies / str(len(states))))
            return change(*arguments, **options)

        return step

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "unlink", "link", "rmdir"):
            patch.setattr(os, name, recorded(getattr(os, name)))
        action()
    return states


def version_in(output):
    """Every way to load the output gives one whole version."""
    for read in (read_file, read_arrays) if output.exists() else (read_arrays,):
        arrays = read(output)
        assert_identical(arrays, version(arrays["a"][0]))
    return arrays["a"][0]


@pytest.mark.parametrize(("old", "new"), [(ONE, ONE), (ONE, TWO), (TWO, ONE), (TWO, TWO), (TWO, FOUR)])
def test_a_kill_at_any_step_leaves_a_whole_output(suffix, old, new, tmp_path):
    folder, name = tmp_path / "out", f"model{suffix}"
    write(folder / name, 1, old)
    states = states_while(lambda: write(folder / name, 2, new), folder, tmp_path / "states")
    versions = [version_in(state / name) for state in states]
    assert versions == sorted(versions) and set(versions) == {1, 2}
    for state in states:
        files = write(state / name, 3, new)
        assert version_in(state / name) == 3
        assert sorted(map(str, state.iterdir())) == sorted(files)


def test_two_kills_in_a_row(tmp_path):
    write(tmp_path / "out" / "m.npz", 1, TWO)
    for first in states_while(
        lambda: write(tmp_path / "out" / "m.npz", 2, TWO), tmp_path / "out", tmp_path / "a"
    ):
        states = states_while(
            lambda at=first: write(at / "m.npz", 3, TWO), first, tmp_path / "b" / first.name
        )
        versions = [version_in(state / "m.npz") for state in states]
        assert versions == sorted(versions) and versions[-1] == 3


def test_a_full_disk_while_old_shards_are_copied_aside(tmp_path, monkeypatch):
    write(tmp_path / "m.npz", 1, TWO)
    before, calls = snapshot(tmp_path), itertools.count()

    def copy_until_full(source, target):
        shutil.copyfile(source, target)
        if next(calls):
            raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(shards, "_duplicate", copy_until_full)
    with pytest.raises(converter.OutputError, match="No space"):
        write(tmp_path / "m.npz", 2, TWO)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("text", ["", "[]", '{"weight_map": {"a": []}}', '{"weight_map": {"a": "../keep"}}'])
def test_a_damaged_old_index(text, tmp_path):
    (tmp_path / "keep").touch()
    files = write(output := tmp_path / "out" / "m.npz", 1, TWO)
    (tmp_path / "out" / "m.npz.index.json").write_text(text)
    assert write(output, 2, TWO) == files
    assert version_in(output) == 2 and (tmp_path / "keep").exists()

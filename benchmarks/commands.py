"""The command lines of one row."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks import ROOT
from benchmarks.peers.models import READERS


class Setup(NamedTuple):
    work: Path
    python: Path  # weightport's interpreter; the peers use the one that runs the benchmark
    scale: float = 1.0
    runs: int = 3
    models: Path | None = None

    @property
    def output(self):
        return self.work / "output"

    @property
    def cli(self):
        script = self.python.with_name("weightport")
        return [script] if script.exists() else [self.python, "-m", "converter"]


class Command(NamedTuple):
    arguments: list
    path: str = ""  # PYTHONPATH
    status: int = 0


def peer(row, model, setup, reader, edit):
    arguments = {
        "batch": [setup.output],
        "inspect": [],
        "diff": [model.with_name("changed.safetensors")],
        "refit": [model.with_name("tuned.safetensors"), _output(row, model, setup)],
    }.get(row.job, [_output(row, model, setup)])
    if limit := (row.options or {}).get("max_shard_size"):
        arguments.append(_option(limit, model, setup))
    job = "convert" if row.job == "match" else row.job
    return Command(
        [sys.executable, "-m", "benchmarks.peers", reader, job, edit, model, *arguments], str(ROOT)
    )


def contenders(row, model, setup):
    """The commands to time on one model, or for a batch on one folder."""
    if row.job == "load_into":
        return _fill_pytorch(model, setup)
    commands = {}
    if not (row.tenth or row.seconds_goal):
        if row.job in ("convert", "batch", "refit"):
            commands["cp"] = Command(["cp", "-R", *files_of(model), setup.output])
        for reader in ["onnx"] if row.job in ("inspect", "refit") else READERS:
            commands[reader] = peer(row, model, setup, reader, row.edit)
    return commands | _weightport(row, model, setup)


def files_of(model):
    """The model, with external data that is named after it."""
    return [path for path in model.parent.iterdir() if path.name.startswith(model.name)]


def follow_match(row, model, setup):
    """Converts with the config that `match` wrote, which is how to tell whether that is right."""
    config = setup.output / "match.yaml"
    return Command([*setup.cli, "convert", model, "-c", config, "-o", _output(row, model, setup)])


def _output(row, model, setup):
    name = "-".join(model.relative_to(setup.models).parts) if row.input == "real" else "model"
    return setup.output / f"{name}{row.suffix}"


def _weightport(row, model, setup):
    options = {name: _option(value, model, setup) for name, value in (row.options or {}).items()}
    outputs = {
        "convert": _output(row, model, setup),
        "refit": _output(row, model, setup),
        "match": setup.output / "match.yaml",
        "batch": setup.output,
    }
    if row.job in outputs:
        options["output"] = str(outputs[row.job])
    second = {"diff": ["changed.safetensors"], "refit": ["tuned.safetensors"]}.get(row.job, [])
    paths = [str(model), *(str(model.with_name(name)) for name in second)]
    flags = []
    for name, value in options.items():
        flags += ["--" + name.replace("_", "-"), *([] if value is True else [value])]
    call = f"converter.{row.job}(*{paths!r}, **{options!r})"
    code = {
        "inspect": f"print(format({call}.parameter_count, ','))",
        "diff": f"print(*(tensor.name for tensor in {call}.different))",
        "batch": f"assert not {call}.failed",
    }.get(row.job, call)
    return {
        "cli": Command([*setup.cli, row.job, *paths, *flags], status=int(row.job == "diff")),
        "api": Command([setup.python, "-c", f"import converter; {code}"]),
    }


def _option(value, model, setup):
    if isinstance(value, dict):
        (setup.work / "config.json").write_text(json.dumps(value))
        return str(setup.work / "config.json")
    if isinstance(value, float):
        return int(value * model.stat().st_size)
    return str(model.with_name(value[1:])) if str(value).startswith("@") else value


def _fill_pytorch(model, setup):
    # PyTorch is installed only beside weightport, so the peer runs there too.
    # The checkout goes last on the path, where it cannot hide the installed weightport.
    code = f"import sys; sys.path.append({str(ROOT)!r})\n"
    code += "from benchmarks.filling import main; main(*sys.argv[1:])"
    loaders = {"onnx": "ready-made", "api": "weightport"}
    return {name: Command([setup.python, "-c", code, loader, model]) for name, loader in loaders.items()}

"""The command lines of one row."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks import ROOT
from benchmarks.peers.converters import CONVERTERS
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


def peer(row, model, setup, reader):
    job, options = row.job, _options(row, model, setup)
    arguments = {
        "batch": [setup.output],
        "inspect": [],
        "diff": _second_input(row, model),
        "match": [options.get("like"), setup.output / "match.json"],
        "refit": [*_second_input(row, model), _output(row, model, setup)],
    }.get(job, [_output(row, model, setup)])
    if job == "convert" and "like" in options:
        job, arguments = "like", [options["like"], *arguments]
    if limit := options.get("max_shard_size"):
        arguments.append(limit)
    return _script("peers", reader, job, row.edit, model, *arguments)


def converter(name, model, setup, prove):
    return _script("peers.converters", name, model, setup.output, *["prove"] * prove)


def run_generated(model, setup, *passes):
    return _script("generated", setup.output, model, *passes)


def reference(row, model, setup):
    """Writes the right output, for a row in which no timed peer does."""
    if row.job == "load_into":
        return Command(["cp", model.with_name("ready.safetensors"), _output(row, model, setup)])
    return peer(row._replace(job="convert"), model, setup, "onnx")


def contenders(row, model, setup):
    """The commands to time on one model, or for a batch on one folder. The peers come first."""
    ours = (
        {"api": _fill("weightport", model, setup)}
        if row.job == "load_into"
        else weightport(row, model, setup)
    )
    return ours if row.tenth else _peers(row, model, setup) | ours


def _peers(row, model, setup):
    if row.job == "load_into":
        return {"by hand": _fill("ready-made", model, setup)}
    if row.job == "pretrained":
        return {"by hand": _script("peers.bert", model, setup.output)}
    if row.job == "generate":
        return {name: converter(name, model, setup, row.options.get("proof", True)) for name in CONVERTERS}
    commands = {}
    if row.job in ("convert", "batch", "refit"):
        commands["cp"] = Command(["cp", "-R", *files_of(model), setup.output])
    readers = ["onnx"] if row.job in ("inspect", "refit") else READERS
    return commands | {reader: peer(row, model, setup, reader) for reader in readers}


def _script(module, *arguments):
    return Command([sys.executable, "-m", f"benchmarks.{module}", *arguments], str(ROOT))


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


def _second_input(row, model):
    names = {"diff": ["changed"], "refit": [row.edit]}.get(row.job, [])
    return [model.with_name(f"{name}.safetensors") for name in names]


def weightport(row, model, setup):
    job, options = "convert" if row.job == "pretrained" else row.job, _options(row, model, setup)
    outputs = {
        "convert": _output(row, model, setup),
        "refit": _output(row, model, setup),
        "match": setup.output / "match.yaml",
        **dict.fromkeys(["batch", "generate", "pretrained"], setup.output),
    }
    if row.job in outputs:
        options["output"] = str(outputs[row.job])
    paths = list(map(str, [model, *_second_input(row, model)]))
    flags = []
    for name, value in options.items():
        flag = ("--no-" if value is False else "--") + name.replace("_", "-")
        flags += [flag] if isinstance(value, bool) else [flag, value]
    call = f"converter.{job}(*{paths!r}, **{options!r})"
    code = {
        "inspect": f"print(format({call}.parameter_count, ','))",
        "diff": f"print(*(tensor.name for tensor in {call}.different))",
        "batch": f"assert not {call}.failed",
    }.get(row.job, call)
    return {
        "cli": Command([*setup.cli, job, *paths, *flags], status=int(row.job == "diff")),
        "api": Command([setup.python, "-c", f"import converter; {code}"]),
    }


def _options(row, model, setup):
    return {name: _option(value, model, setup) for name, value in (row.options or {}).items()}


def _option(value, model, setup):
    if isinstance(value, dict):
        (setup.work / "config.json").write_text(json.dumps(value))
        return str(setup.work / "config.json")
    if isinstance(value, float):
        return int(value * model.stat().st_size)
    return str(model.with_name(value[1:])) if str(value).startswith("@") else value


def _fill(loader, model, setup):
    # The peer runs beside weightport too, so that both have the same PyTorch.
    # The checkout goes last on the path, where it cannot hide the installed weightport.
    code = f"import sys; sys.path.append({str(ROOT)!r})\n"
    code += "from benchmarks.filling import main; main(*sys.argv[1:])"
    return Command([setup.python, "-c", code, loader, model])

"""Runs one row: whole processes, interleaved, on a warm cache and into an empty folder."""

import functools
import json
import os
import shutil
import subprocess
import sys
from statistics import median
from typing import NamedTuple

from benchmarks import ROOT, checks, commands, inputs
from benchmarks.peers.converters import CONVERTERS
from benchmarks.rows import OURS, peers_in

# These can change what numpy does as it is imported, and users do not set them.
_UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")
# A peer that the first round shows to be this much slower than another is not run again.
_OUT_OF_THE_RACE = 1.3
_PASSES_IN_A_RUN = 7


class Run(NamedTuple):
    seconds: float
    peak: int  # of the largest single process
    text: str


def measure(row, setup):
    """Median seconds by contender, and weightport's peak bytes. A wrong output raises `Failure`."""
    try:
        if row.job == "forward":
            return _time_forward(row, setup)
        result = _measure(row, setup)
        if row.tenth:
            small = _measure(row._replace(input=row.tenth), setup)
            result["tenth"] = {name: small[name] for name in OURS if name in small}
            result["tenth_peak"] = small["peak"]
        return result
    finally:
        shutil.rmtree(setup.output, ignore_errors=True)


def _measure(row, setup):
    models = _models(row, setup)
    each = [commands.contenders(row, model, setup) for model in models]
    racing = {name: [found[name] for found in each] for name in each[0]}
    _warm(models)
    left_out = _wrong_converters(models[0], setup) if row.job == "generate" else []
    racing = {name: steps for name, steps in racing.items() if name not in left_out}
    runs, expected = {name: [] for name in racing}, None
    if row.tenth or row.job in ("match", "load_into"):
        reference = [commands.reference(row, model, setup) for model in models]
        expected = _outcome(row, _run(reference, setup), setup)
    for round_ in range(setup.runs):
        for name, steps in racing.items():
            run = _run(steps, setup)
            runs[name].append(run)
            if round_ or name == "cp":
                continue
            if name in OURS and row.job == "generate":
                execute(commands.run_generated(models[0], setup), setup)
            elif name in OURS:
                _complete(row, steps, models[0], setup)
                _check(row, name, expected, _outcome(row, run, setup))
            elif expected is None and row.job != "generate":
                expected = _outcome(row, run, setup)
        peers = {name: runs[name][0].seconds for name in peers_in(racing)}
        for name, seconds in peers.items():
            if seconds > _OUT_OF_THE_RACE * min(peers.values()):
                del racing[name]
    result = {name: median(run.seconds for run in found) for name, found in runs.items()}
    if row.cost:
        result["peer_peak"] = max(run.peak for run in runs[min(peers_in(result), key=result.get)])
    if row.job == "generate":
        result["left_out"] = left_out
    return result | {"peak": max(run.peak for name in OURS for run in runs.get(name, ()))}


@functools.cache
def _wrong_converters(model, setup):
    """Those that fail on the model, or whose result differs from onnxruntime's."""
    wrong = []
    for name in CONVERTERS:
        try:
            _run([commands.converter(name, model, setup, prove=True)], setup)
        except checks.Failure as failure:
            wrong.append(name)
            print(f"{name} is left out on {model}: {str(failure).strip().splitlines()[-1]}", file=sys.stderr)
    if len(wrong) == len(CONVERTERS):
        raise checks.Failure(f"no peer is right on {model}")
    return wrong


def _time_forward(row, setup):
    (model,) = _models(row, setup)
    _run([commands.weightport(row._replace(job="generate"), model, setup)["cli"]], setup)
    passes = _PASSES_IN_A_RUN * setup.runs
    return json.loads(execute(commands.run_generated(model, setup, passes), setup).text)


def _models(row, setup):
    if row.input == "real":
        return sorted(setup.models.rglob("*.onnx"))
    return [inputs.prepare(row.input, setup) / ("models" if row.job == "batch" else "model.onnx")]


def _warm(models):
    for folder in {model.parent for model in models}:
        for path in filter(os.path.isfile, folder.rglob("*")):
            with open(path, "rb") as file:
                while file.read(1 << 22):
                    pass


def _complete(row, steps, model, setup):
    """Does, untimed, what it takes to have weights to compare."""
    if row.job == "match":
        execute(commands.follow_match(row, model, setup), setup)
    elif row.job == "load_into":
        (step,) = steps
        execute(step._replace(arguments=[*step.arguments, setup.output / "model.safetensors"]), setup)


def _outcome(row, run, setup):
    return run.text if row.job in ("inspect", "diff") else checks.snapshot(setup.output, bool(row.tolerance))


def _check(row, name, expected, actual):
    try:
        if isinstance(expected, str):
            checks.compare_text(expected, actual)
        else:
            # In real models, weightport also finds weights in subgraphs and attributes.
            checks.compare(expected, actual, row.tolerance, allow_extra=row.needs_real_models)
    except checks.Failure as failure:
        raise checks.Failure(f"the {name.upper()}'s output is wrong: {failure}") from None


def _run(steps, setup):
    shutil.rmtree(setup.output, ignore_errors=True)
    setup.output.mkdir(parents=True)
    os.sync()
    seconds, peaks, texts = zip(*(execute(step, setup) for step in steps))
    return Run(sum(seconds), max(peaks), "".join(texts))


def execute(command, setup):
    environment = {name: value for name, value in os.environ.items() if name not in _UNSET}
    environment["PYTHONPATH"] = command.path
    record, arguments = setup.work / "stopwatch.txt", list(map(str, command.arguments))
    stopwatch = [sys.executable, "-I", "-S", ROOT / "benchmarks" / "stopwatch.py", record]
    done = subprocess.run(
        [*stopwatch, *arguments], cwd=setup.work, env=environment, capture_output=True, text=True
    )
    if not done.returncode:
        seconds, peak, status = record.read_text().split()
        if int(status) == command.status:
            return Run(float(seconds), int(peak), done.stdout)
    raise checks.Failure(f"{' '.join(arguments)} failed:\n{(done.stdout + done.stderr)[-2000:]}")

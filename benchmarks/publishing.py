"""Puts the table and the chart into the manual."""

import json
import os
import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

from benchmarks import ROOT, table
from benchmarks.peers.converters import CONVERTERS

PAGE = ROOT / "docs" / "benchmarks.md"
START, END = "<!-- table -->", "<!-- /table -->"
_LIBRARIES = ("onnx", "onnx-ir", "safetensors", "h5py", "numpy", "ml_dtypes", "torch", "transformers")


def can_publish(page=PAGE):
    return page.exists() and bool(re.search(f"(?s){START}.*{END}", page.read_text("utf-8")))


def publish(measured, setup, page=PAGE):
    """`measured` pairs each row with its result."""
    lines = [table.HEADER, *(table.line(row, result) for row, result in measured)]
    before, rest = page.read_text("utf-8").split(START, 1)
    notes = "\n".join(table.notes(measured))
    text = "\n\n".join([START, "\n".join(lines), notes, _conditions(measured, setup), END])
    page.write_text(before + text + rest.split(END, 1)[1], "utf-8")
    draw(measured, setup.python, page.with_suffix(".svg"))


def draw(measured, python, path):
    bars = [
        {"name": row.name.split(" (")[0], "ratio": verdict.ratio, "goal": row.goal, "met": verdict.met}
        for row, result in measured
        if (verdict := table.judge(row, result)).peer and not (row.is_a_cost or row.seconds_goal)
    ]
    chart = [python, "-I", ROOT / "benchmarks" / "chart.py", path]
    subprocess.run(chart, input=json.dumps(bars), text=True, check=True)


def _conditions(measured, setup):
    code = "from importlib.metadata import version; print(version('weightport'))"
    ours = subprocess.check_output([setup.python, "-I", "-c", code], text=True).strip()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    libraries = [*_LIBRARIES, *CONVERTERS]
    runs = " or ".join(map(str, sorted({result["runs"] for _, result in measured})))
    return (
        f"{_processor()}, {os.cpu_count()} cores, {memory:.0f} GiB, {platform.system()}. "
        f"Python {platform.python_version()}, weightport {ours}. "
        f"Peers: {', '.join(f'{name} {version(name)}' for name in libraries)}. Medians of {runs} runs."
    )


def _processor():
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.machine()

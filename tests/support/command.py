"""Runs the command in a process of its own."""

import subprocess
import sys

import pytest

from tests.support.models import ROOT

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals, links or limits")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's accounting of memory")


def start(*arguments, before="", after="", **options):
    """`before` and `after` are Python code to run around the command."""
    code = "\n".join(
        ["import sys", before, "from converter.cli import main", "status = main()", after, "sys.exit(status)"]
    )
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "encoding": "utf-8",
        "cwd": ROOT,
    } | options
    return subprocess.Popen([sys.executable, "-X", "utf8", "-c", code, *map(str, arguments)], **options)


def finish(process):
    try:
        out, err = process.communicate(timeout=120)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(*arguments, **options):
    return finish(start(*arguments, **options))


def limit(name, value):
    """Code for `before` that sets a resource limit."""
    return f"import resource; resource.setrlimit(resource.RLIMIT_{name}, ({value}, {value}))"

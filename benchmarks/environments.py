"""The two virtual environments. This file needs only the standard library."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import ROOT
from benchmarks.peers.converters import CONVERTERS

# Later ml_dtypes are slow to import, and beating that would prove nothing.
PEERS = ["onnx", "onnx-ir", "safetensors", "h5py", "numpy", "ml_dtypes<0.6"]
TORCH = "torch==2.13.0"


def peers_python(work):
    return _environment(work / "peers", PEERS)


def equip_pytorch_peers(work):
    _environment(work / "peers", [TORCH, "onnxruntime", "transformers"])
    # Their one further dependency is torchvision, which would replace PyTorch with a build of several GB.
    _environment(work / "peers", CONVERTERS, "--no-deps")


def weightport_python(work, extras):
    """An interpreter with this checkout freshly installed, from a wheel and byte-compiled."""
    python = _environment(work / "weightport", extras)
    with tempfile.TemporaryDirectory() as folder:
        _pip(python, "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
        (wheel,) = Path(folder).glob("*.whl")
        _pip(python, "uninstall", "--yes", "weightport")
        _pip(python, "install", "--compile", wheel)
    return python


def _environment(folder, requirements, *flags):
    python, record = folder / "bin" / "python", folder / "installed.txt"
    if not record.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        record.touch()
    installed = record.read_text().split()
    if missing := [name for name in requirements if name not in installed]:
        print(f"Installing {', '.join(missing)} in {folder}", file=sys.stderr)
        _pip(python, "install", *flags, *missing)
        record.write_text("\n".join(installed + missing))
    return python


def _pip(python, *arguments):
    # Isolated, so that pip does not take the checkout on PYTHONPATH for an installed package.
    done = subprocess.run([python, "-I", "-m", "pip", *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"pip {arguments[0]} failed:\n{done.stdout}{done.stderr}")

"""The benchmark behind `scripts/benchmark`, for Linux and macOS. Start reading at `rows`."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

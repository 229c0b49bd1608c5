"""The inputs by name. Each is made once for each scale, and kept in the work folder."""

import itertools
import math
import shutil
import zlib
from pathlib import Path

from benchmarks import graphs
from benchmarks.checks import Failure
from benchmarks.commands import files_of


def arcface_width(scale):
    return max(4, round(64 * math.sqrt(scale)))


def download(folder, repository, *files):
    from huggingface_hub import hf_hub_download

    for file in files:
        shutil.copyfile(hf_hub_download(repository, file), folder / Path(file).name)


def small_copies(folder, real, count):
    """Copies, in turn, of the single-file models of up to 5 MB in the folder `real`."""
    paths = sorted(Path(real).rglob("*.onnx"))
    small = [path for path in paths if path.stat().st_size <= 5e6 and len(files_of(path)) == 1]
    if not small:
        raise Failure(f"{real} holds no single-file model of up to 5 MB")
    (folder / "models").mkdir()
    for index, path in zip(range(count), itertools.cycle(small)):
        shutil.copyfile(path, folder / "models" / f"model_{index}.onnx")


def recipes(scale, real):
    def count(full):
        return max(2, round(full * scale))

    def side(full):
        return 32 * max(1, round(full * math.sqrt(scale) / 32))

    mix = [
        (count(150), (0.1e6, 3e6), (30, 150)),
        (count(40), (3e6, 25e6), (20, 100)),
        (count(10), (25e6, 100e6), (50, 150)),
    ]
    return {
        "arcface": (graphs.arcface, arcface_width(scale)),
        "small": (graphs.arcface, 4),
        "100MB": (graphs.matrices, 2, side(1024)),
        "250MB": (graphs.matrices, 5, side(1024)),
        "1GB": (graphs.matrices, 20, side(1024)),
        "1GB-tuned": (graphs.tuned_matrices, 20, side(1024)),
        "3GB": (graphs.matrices, 60, side(1024), "external"),
        "matrix": (graphs.one_matrix, side(16000)),
        "float_data": (graphs.matrices, 2, side(1024), "float_data"),
        "int32_data": (graphs.matrices, 2, side(1024), "int32_data"),
        "int8": (graphs.matrices, 5, side(1024), "int8"),
        "int4": (graphs.four_bits, 15, side(2048)),
        "convs": (graphs.convs, 26, side(512)),
        **{f"tiny-{n}": (graphs.tiny, count(n)) for n in (1000, 5000, 10000, 50000)},
        **{f"named-{n}": (graphs.linears, count(n), True) for n in (1000, 10000)},
        **{f"unnamed-{n}": (graphs.linears, count(n), False) for n in (1000, 10000)},
        "decoder": (graphs.decoder, 16, side(1024)),
        "minilm": (download, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", "config.json"),
        "real-copies": (small_copies, str(real), count(200)),
        "zoo": (graphs.zoo, [(n, [size * min(scale, 1) for size in sizes], d) for n, sizes, d in mix]),
    }


def prepare(name, setup):
    """The input's folder. A change to its recipe or to the generators makes it anew."""
    make, *arguments = recipes(setup.scale, setup.models)[name]
    folder = setup.work / "inputs" / f"{name}-x{setup.scale:g}"
    record, recipe = folder / "recipe.txt", f"{arguments} {zlib.crc32(Path(graphs.__file__).read_bytes())}"
    if not record.exists() or record.read_text() != recipe:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        make(folder, *arguments)
        record.write_text(recipe)
    return folder

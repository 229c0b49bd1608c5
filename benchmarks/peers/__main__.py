"""python -m benchmarks.peers READER JOB EDIT MODEL [ARGUMENT...]"""

import json
import os
import sys

import numpy as np

from benchmarks.peers.edits import EDITS
from benchmarks.peers.models import READERS


def save(weights, path):
    if path.endswith(".npz"):
        np.savez(path, **weights)
    elif path.endswith(".h5"):
        import h5py

        with h5py.File(path, "w") as file:
            for name, array in weights.items():
                file.create_dataset(name, data=array)
    else:
        from safetensors.numpy import save_file

        save_file(weights, path)


def save_shards(weights, path, limit):
    shards, size = [{}], 0
    for name, array in weights.items():
        if shards[-1] and size + array.nbytes > limit:
            shards, size = [*shards, {}], 0
        shards[-1][name] = array
        size += array.nbytes
    places = {}
    for number, shard in enumerate(shards, start=1):
        file = f"{path.removesuffix('.safetensors')}-{number:05}-of-{len(shards):05}.safetensors"
        save(shard, file)
        places |= dict.fromkeys(shard, os.path.basename(file))
    with open(f"{path}.index.json", "w") as index:
        json.dump({"weight_map": places}, index)


def check_shapes(weights, template):
    from safetensors import safe_open

    with safe_open(template, "numpy") as file:
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
    if shapes != {name: array.shape for name, array in weights.items()}:
        sys.exit("the weights do not fit the template")
    return weights


def refit(model, weights, output, transposed):
    import onnx
    from safetensors.numpy import load_file

    proto, tuned = onnx.load(model), load_file(weights)
    for tensor in proto.graph.initializer:
        array = tuned[tensor.name]
        tensor.raw_data = (array.T if transposed else array).tobytes()
    onnx.save(proto, output)


def main(reader, job, edit_name, model, *arguments):
    read, edit = READERS[reader], EDITS[edit_name]
    match job, arguments:
        case "convert", [output]:
            save(edit(read(model)), output)
        case "convert", [output, limit]:
            save_shards(edit(read(model)), output, int(limit))
        case "like", [template, output]:
            save(check_shapes(edit(read(model)), template), output)
        case "match", [template, output]:
            with open(output, "w") as file:
                json.dump(list(check_shapes(edit(read(model)), template)), file)
        case "batch", [folder]:
            for name in os.listdir(model):
                output = os.path.join(folder, name.replace(".onnx", ".safetensors"))
                save(edit(read(os.path.join(model, name))), output)
        case "inspect", []:
            print(f"{sum(int(np.prod(tensor.dims)) for tensor in read(model).graph.initializer):,}")
        case "diff", [other]:
            from safetensors.numpy import load_file

            theirs = load_file(other)
            print(*(name for name, array in read(model).weights() if not np.array_equal(array, theirs[name])))
        case "refit", [weights, output]:
            refit(model, weights, output, edit_name == "transpose")
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:])

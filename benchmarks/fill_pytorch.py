"""python -m benchmarks.fill_pytorch LOADER MODEL WIDTH [OUTPUT]: builds ArcFace in PyTorch, and fills it."""

import sys


def main(loader, model, width, output=None):
    import torch

    from examples.arcface.arcface_pytorch import iresnet

    target = iresnet(width=int(width), embedding=8 * int(width))
    if loader == "weightport":
        import converter

        converter.load_into(target, model)
    else:
        from benchmarks.peers.arcface import state_dict
        from benchmarks.peers.models import READERS

        weights = state_dict(READERS[loader](model))
        target.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    if output:
        from safetensors.torch import save_file

        save_file(target.state_dict(), output)


if __name__ == "__main__":
    main(*sys.argv[1:])

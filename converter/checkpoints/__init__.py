"""Reads weights files (safetensors, npz, HDF5, .keras, .pt and shard indexes) as lazy tensors."""

from converter.checkpoints.checkpoint import Checkpoint
from converter.checkpoints.opening import is_checkpoint_path, open_checkpoint

__all__ = ["Checkpoint", "is_checkpoint_path", "open_checkpoint"]

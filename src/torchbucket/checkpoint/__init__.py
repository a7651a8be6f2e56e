"""Saving and finding checkpoints."""

from torchbucket.checkpoint._checkpoints import Checkpoint, Checkpoints
from torchbucket.checkpoint.layouts._torch_file import load, save

__all__ = ["Checkpoint", "Checkpoints", "load", "save"]

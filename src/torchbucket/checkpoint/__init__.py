"""Saving and finding checkpoints."""

from torchbucket.checkpoint._checkpoints import Checkpoint, Checkpoints
from torchbucket.checkpoint._files import load, save

__all__ = ["Checkpoint", "Checkpoints", "load", "save"]

"""Saving and finding checkpoints."""

from torchbucket.checkpoint._checkpoints import Checkpoints
from torchbucket.checkpoint._files import load, save

__all__ = ["Checkpoints", "load", "save"]

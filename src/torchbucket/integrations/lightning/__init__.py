"""Lightning with data from a bucket and checkpoints to one. See docs/frameworks.md."""

from torchbucket.integrations.lightning._checkpoint_io import CheckpointIO
from torchbucket.integrations.lightning._exact_resume import ExactResume

__all__ = ["CheckpointIO", "ExactResume"]

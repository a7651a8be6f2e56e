"""Lightning with data from a bucket and checkpoints to one.

A `tb.Loader`, or a DataLoader over a `tb.ObjectStream`, resumes at the right sample with nothing
added, since installing torchbucket gives every `lightning.Trainer` a callback that places them.
"""

from torchbucket.integrations.lightning._checkpoint_io import CheckpointIO
from torchbucket.integrations.lightning._exact_resume import ExactResume

__all__ = ["CheckpointIO", "ExactResume"]

"""A platform job's inputs and outputs. Nothing here imports torch."""

from torchbucket.job._prepare import Job, prepare

__all__ = ["Job", "prepare"]

"""Stands in for MoXing's `mox.file`."""

from torchbucket.compat.moxing import file

__all__ = ["file"]

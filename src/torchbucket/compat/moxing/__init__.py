"""MoXing's `mox.file`. The differences are listed in docs/migrating.md."""

from torchbucket.compat.moxing import file

__all__ = ["file"]

"""OpenI's `openi.context`. The differences are listed in docs/migrating.md."""

from torchbucket.compat.openi import context

__all__ = ["context"]

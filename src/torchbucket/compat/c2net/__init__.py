"""OpenI's `c2net.context`. The differences are listed in docs/migrating.md."""

from torchbucket.compat.c2net import context

__all__ = ["context"]

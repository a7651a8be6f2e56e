"""Stands in for OpenI's `openi.context`."""

from torchbucket.compat.openi import context

__all__ = ["context"]

"""Stands in for OpenI's `c2net.context`."""

from torchbucket.compat.c2net import context

__all__ = ["context"]

"""The `torchbucket` command."""

from torchbucket.cli._commands import main

__all__ = ["main"]

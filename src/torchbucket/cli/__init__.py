"""The `torchbucket` command."""

from torchbucket.cli._main import main

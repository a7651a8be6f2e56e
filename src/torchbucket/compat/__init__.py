"""The interfaces that torchbucket replaces, as thin fronts over its own mechanisms."""

from torchbucket.compat._redirect import redirect_variables

__all__ = ["redirect_variables"]

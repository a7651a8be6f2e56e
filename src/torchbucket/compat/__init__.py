"""The interfaces that torchbucket replaces, as thin fronts over its own mechanisms."""

"""A trained model as files that can be used without the run."""

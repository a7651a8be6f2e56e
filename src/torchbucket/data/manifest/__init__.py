"""The index of a dataset: where each sample's bytes are."""

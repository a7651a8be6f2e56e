"""One step: from a batch to new weights, on any device and any number of ranks."""

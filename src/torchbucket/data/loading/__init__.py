"""From indices to batches: fetching ahead, transforming and collating."""

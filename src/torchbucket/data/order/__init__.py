"""Which samples are read and in what order, and how far a reader has come."""

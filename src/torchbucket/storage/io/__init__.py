"""Objects as files to read and write."""

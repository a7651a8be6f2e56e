"""Finding samples in archives, text files and tables, and decoding pictures."""

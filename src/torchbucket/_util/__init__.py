"""Small helpers that every package may use. None knows of stores or datasets."""

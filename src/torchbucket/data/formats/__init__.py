"""How samples lie in objects, archives, text files, tables, Parquet and token files."""

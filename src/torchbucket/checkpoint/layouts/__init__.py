"""How a state is laid out in files: torch's own format, safetensors, or shards."""

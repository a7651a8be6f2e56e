"""The config file: its keys, and the classes and optimizers that it names."""

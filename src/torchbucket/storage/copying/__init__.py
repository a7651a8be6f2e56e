"""Copying files and folders between any two stores."""

"""Tagging, word segmentation, named entities and dependency parsing over one encoder."""

"""Giving a run its batches, and keeping its validation data apart from the rest."""

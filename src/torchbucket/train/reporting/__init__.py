"""What a run measures, and the logs and tables that show it."""

"""Exports a small random instance of every model type of transformers, for each task that it can do."""

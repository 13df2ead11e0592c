"""Decompositions of views, indexing, creation and reductions."""

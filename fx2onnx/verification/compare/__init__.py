"""Runs one call in PyTorch and in the graph, and compares the results."""

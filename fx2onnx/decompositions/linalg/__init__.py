"""Decompositions of `torch.linalg`."""

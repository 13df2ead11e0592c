"""Decompositions of `torch.special`."""

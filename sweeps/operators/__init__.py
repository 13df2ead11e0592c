"""Exports every operator of PyTorch's OpInfo database, and compares it with eager."""

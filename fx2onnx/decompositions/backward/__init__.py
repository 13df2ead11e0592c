"""The operators that autograd calls for derivatives, where PyTorch has no decomposition for every size."""

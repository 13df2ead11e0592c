"""Symbolic functions, as written for the TorchScript exporter, run against a `g` of ours."""

"""Traces a model to one aten graph, with symbolic sizes and no mutation.

This is the only package that touches torch's private tracing interfaces.
"""

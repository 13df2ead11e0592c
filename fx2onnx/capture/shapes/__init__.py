"""Symbolic shapes and their inference."""

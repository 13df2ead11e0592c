"""Finds the cause of a mismatch."""

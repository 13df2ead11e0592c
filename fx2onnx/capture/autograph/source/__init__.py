"""Finds, simplifies and swaps a function's source."""

"""Decompositions of layers and losses."""

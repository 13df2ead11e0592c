"""Chooses the calls to verify."""

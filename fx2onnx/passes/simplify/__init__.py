"""Passes that remove or cheapen nodes, for every target."""

"""The Python process around the model: patches, signals, source locations and reachable state."""

"""Runs the float graph for a quantization scheme, measures the result, and chooses each layer's format."""

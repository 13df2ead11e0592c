"""Python's built-ins and type checks, in versions that keep a symbolic value symbolic."""

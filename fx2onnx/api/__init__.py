"""`export` and `Program`."""

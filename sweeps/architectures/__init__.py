"""Exports small random instances of many architectures, and compares them with eager at other sizes."""

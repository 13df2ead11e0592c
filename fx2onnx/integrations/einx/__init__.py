"""Lets einx's operations take dynamic sizes."""

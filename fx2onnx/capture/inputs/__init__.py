"""The forms that a model and its examples come in."""

"""The options of an export, and its stages in order."""

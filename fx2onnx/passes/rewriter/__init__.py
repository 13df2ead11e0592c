"""The machinery of rewrite rules."""

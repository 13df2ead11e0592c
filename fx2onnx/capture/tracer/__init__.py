"""The dispatch mode that records aten operators."""

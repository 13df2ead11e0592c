"""Traces each path through the model's Python, and joins the state that the paths leave."""

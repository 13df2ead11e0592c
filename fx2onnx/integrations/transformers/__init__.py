"""transformers: its caches as arguments, and the components of a pretrained model's folder.

Importing this package does not import transformers.
"""

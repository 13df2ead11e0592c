"""Example inputs for a pretrained model, derived from its processor and its signature."""

"""Brings a pretrained model into memory, or onto the meta device."""

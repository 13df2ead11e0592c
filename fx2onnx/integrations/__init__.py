"""Bridges to other libraries. Nothing below the exporter imports them."""

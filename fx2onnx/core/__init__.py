"""What every layer shares: errors, symbolic numbers, the types of the captured graph, schemas and pytrees."""

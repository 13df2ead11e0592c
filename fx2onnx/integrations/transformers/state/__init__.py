"""What a decoder carries from token to token besides keys and values, found by running it."""

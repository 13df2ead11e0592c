"""If, Loop and sequences in the captured graph."""

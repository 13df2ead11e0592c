"""Takes a model that sees images apart, by watching it run."""

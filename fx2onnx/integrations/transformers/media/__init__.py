"""Takes a model that sees images or hears sounds apart, by watching it run."""

"""What the Hugging Face libraries share: the hub's repositories, and folders of graphs."""

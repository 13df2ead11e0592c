"""What each runtime supports, as data."""

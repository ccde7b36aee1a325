"""Finding the ranks that a launcher started, or starting them."""

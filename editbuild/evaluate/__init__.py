"""Evidence of what an edit does."""

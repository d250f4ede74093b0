"""Model passes to statistics."""

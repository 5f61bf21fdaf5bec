"""A user's own map-style dataset."""

"""A compiled model as a folder on disk."""

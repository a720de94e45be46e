"""A checkpoint's files: where they are, and what they hold."""

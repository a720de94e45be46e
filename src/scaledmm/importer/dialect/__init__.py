"""Reads and tidies the Torch dialect, whether it was imported or parsed."""

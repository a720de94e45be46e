"""The commands that give text to a checkpoint."""

"""Exports a module, and reads how an exported program is called."""

"""Rewrites of the FX graph."""

"""The FX graph that is compiled, and the ways to read and edit it."""

"""The code generators of the ops in the registry, by back end, and the numerics that they share."""

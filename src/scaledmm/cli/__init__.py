"""The commands `scaledmm` and `scaledmm-opt`."""

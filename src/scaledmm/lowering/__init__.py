"""From verified calls to the IR that IREE compiles."""

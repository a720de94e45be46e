"""Quantisers in IR: each rule's arithmetic, and a whole-tensor form of it for any target."""

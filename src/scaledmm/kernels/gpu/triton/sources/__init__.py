"""Triton's kernels. Only its child process imports them, and they import nothing of scaledmm's but one another.

A kernel takes its inputs, then its outputs, then its integers, as IREE passes them. An absent pointer is None.
A constant that was given as a dict is a named tuple.
"""

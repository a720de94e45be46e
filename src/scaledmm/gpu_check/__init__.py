"""The GPU check: holds a real GPU's results to the reference, and times it beside PyTorch.

`planning` and `building` need the compilers. The rest needs only PyTorch and the runtime, so that a bundle can run it.
"""

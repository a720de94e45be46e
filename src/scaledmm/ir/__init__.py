"""MLIR from Python: the bindings, a typed builder over them, and the program that flows down the pipeline."""

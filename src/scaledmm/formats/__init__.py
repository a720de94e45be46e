"""The facts of each low-precision format, as plain data. Nothing here imports torch or MLIR."""

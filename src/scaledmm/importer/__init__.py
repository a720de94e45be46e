"""From exported programs and MLIR files to the Torch dialect."""

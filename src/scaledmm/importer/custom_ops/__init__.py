"""The operators that scaledmm registers with PyTorch. Importing a module registers its operators."""

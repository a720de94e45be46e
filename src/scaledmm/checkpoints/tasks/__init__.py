"""What a model is compiled to do."""

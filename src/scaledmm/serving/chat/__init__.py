"""`/v1/chat/completions`: a conversation on its way to the model, and its answer on the way back."""

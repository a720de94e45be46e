"""The passes that replace calls in the Torch dialect by described ops."""

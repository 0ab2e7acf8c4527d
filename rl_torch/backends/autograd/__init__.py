"""The autograd backend."""

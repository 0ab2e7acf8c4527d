"""The operations as kernels."""

"""Turns objects and modules into kernels."""

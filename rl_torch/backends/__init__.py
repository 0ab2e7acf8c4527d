"""The operations that rules are written against, in torch and in kernels."""

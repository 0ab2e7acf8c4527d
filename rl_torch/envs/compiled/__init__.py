"""Compiled forms of Gymnasium environments, one to a file."""

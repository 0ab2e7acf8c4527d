"""Saves a graph of Python objects as plain data, and restores it without unpickling code."""

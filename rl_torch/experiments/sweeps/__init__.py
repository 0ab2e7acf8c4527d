"""Runs every setting with every seed, on this machine or on a cluster."""

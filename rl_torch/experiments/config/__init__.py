"""Parses configs, and builds the objects that their sections describe."""

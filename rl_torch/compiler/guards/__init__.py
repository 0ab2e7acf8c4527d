"""Detects the changes that invalidate compiled code."""

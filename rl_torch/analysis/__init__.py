"""Exact values, rollouts, returns and intervals."""

"""Compares runs with rankings, plots and tables. The figures use the same plotting and tables."""

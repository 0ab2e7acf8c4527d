"""Configs, and what runs them: single runs, sweeps and reports."""

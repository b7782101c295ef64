"""Factorial hazard campaigns."""

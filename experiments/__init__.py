"""Testbeds, scoring, reports and reproductions."""

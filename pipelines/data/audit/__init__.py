"""Finds what a plant's history holds besides healthy readings, before anything is fitted to it."""

"""Loads tables, arrays, recordings and public data sets into a `Dataset`."""

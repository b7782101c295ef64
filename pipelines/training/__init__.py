"""Trains the contents of a bundle. Requires the `cloud` extra."""

DEFAULT_BUDGET_S = 90

"""Injects hazards into a testbed, verifies their effect, and clears them."""

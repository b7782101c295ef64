"""Measures a bundle's robustness to attacks, with its novelty check and guard enabled."""

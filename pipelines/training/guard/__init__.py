"""Calibrates a bundle's confidence limits, rebaselines it, and trains MMSLA."""

MMSLA_TRAINING_STEPS = 1200

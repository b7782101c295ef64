"""Replays recorded data through a bundle's guard and the plant's alarm rule, without a plant."""

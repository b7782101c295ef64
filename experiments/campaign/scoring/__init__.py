"""Evaluates a run from its history, by comparing results and diagnoses with the ground truth."""

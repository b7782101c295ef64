"""Trains and scores diagnosers on the tasks of a run."""

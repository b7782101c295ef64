"""Turns diagnosis events into incidents. Only `actor.py` does I/O."""

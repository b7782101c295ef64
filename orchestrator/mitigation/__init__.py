"""Turns incidents into commands, with one pure mitigator per layer, each in a Ray actor."""

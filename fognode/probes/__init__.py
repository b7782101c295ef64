"""Scheduled known-answer probes of a node's bundles."""

"""Hazards that a node applies to itself. Each has a lease, which the node expires locally."""

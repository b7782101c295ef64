"""Runs a real orchestrator and real agents on this host, and injects hazards into them."""

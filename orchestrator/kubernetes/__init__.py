"""Enrols the agents of a Kubernetes cluster by their service-account tokens."""

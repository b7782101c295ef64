"""Measures default bundles on public plant histories, beside simple baselines."""

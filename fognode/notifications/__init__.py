"""Notification settings, debouncing, the outbox and the receivers, for `serve` and agents."""

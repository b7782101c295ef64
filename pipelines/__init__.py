"""Data loading, features, bundles, inference, training and the guard."""

DEFAULT_FALSE_ALARM_RATE = 0.01
FALSE_ALARM_RATE_RANGE = (1e-6, 0.25)

"""Offline evaluation of classifiers, the guard and diagnosers, without a running plant."""

"""A long fault-injection run against a real plant: schedule, injection, records and verdict."""

"""The history: one SQLite file that records a plant's or a campaign run's activity."""

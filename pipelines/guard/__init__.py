"""The guard: detects deviations in each window, repairs what it can, and sets the status."""

"""Runtime metrics of a node: its process, its cgroup, its host and its processor."""

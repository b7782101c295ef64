"""The benchmarks. Each name in `BENCHMARKS` is a module with a `run_benchmark` function."""

BENCHMARKS = ("dispatch", "failover", "footprint", "scale", "placement", "features")

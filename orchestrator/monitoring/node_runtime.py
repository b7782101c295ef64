"""Decodes a node's latest runtime sample for display."""

import math
from collections.abc import Mapping

from fognode.wire.v1 import fogward_pb2 as pb
from pipelines.runtime_metrics import RUNTIME_METRICS, ThrottlingFlag


def decode_runtime(node: pb.NodeStatus) -> dict[str, float]:
    """Return the values that `node` has measured, by name.

    A temperature that a drill has set is `simulated_temperature_c`, and never `temperature_c`.
    """
    pairs = zip(RUNTIME_METRICS, node.runtime, strict=False)  # An older agent sends fewer.
    runtime = {name: value for name, value in pairs if math.isfinite(value)}
    if runtime.pop("temperature_is_simulated", 0) and "temperature_c" in runtime:
        runtime["simulated_temperature_c"] = runtime.pop("temperature_c")
    return runtime


def decode_throttling_flags(runtime: Mapping[str, float]) -> dict[str, bool]:
    """Return whether each of a Raspberry Pi's flags is set, or nothing for another host."""
    if "throttling_flags" not in runtime:
        return {}
    bits = int(runtime["throttling_flags"])
    return {str(flag.name).lower(): bool(bits & flag) for flag in ThrottlingFlag}

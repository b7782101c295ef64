"""Converts the nodes' statuses to Prometheus metrics. A value that is not measured is absent."""

from collections.abc import Iterator, Sequence

from prometheus_client import Metric

from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.monitoring.node_runtime import decode_runtime, decode_throttling_flags
from orchestrator.monitoring.prometheus_family import build_metric_family

_RUNTIME_GAUGES = {
    "cpu_percent": ("cpu_ratio", "The agent's CPU usage, in cores.", 0.01),
    "memory_percent": ("memory_ratio", "The agent's fraction of host memory.", 0.01),
    "temperature_c": ("temperature_celsius", "The processor's measured temperature.", 1),
    "simulated_temperature_c": (
        "simulated_temperature_celsius",
        "The temperature that a drill simulates.",
        1,
    ),
    "memory_bytes": ("memory_bytes", "The agent's resident memory.", 1),
    "memory_growth_bytes": (
        "memory_growth_bytes",
        "The growth of the agent's memory since it started, excluding bundle loads.",
        1,
    ),
    "memory_headroom_bytes": ("memory_headroom_bytes", "What the agent can still allocate.", 1),
    "inference_percent": ("inference_ratio", "The fraction of time spent on inference.", 0.01),
    "inference_wait_percent": (
        "inference_wait_ratio",
        "The fraction of time in which inference waited for a core.",
        0.01,
    ),
    "host_cpu_percent": ("host_cpu_ratio", "The used fraction of all the host's cores.", 0.01),
    "host_memory_percent": ("host_memory_ratio", "The used fraction of the host's memory.", 0.01),
    "cgroup_cpu_percent": ("cgroup_cpu_ratio", "The cgroup's CPU usage, in cores.", 0.01),
    "cgroup_throttled_percent": (
        "cgroup_throttled_ratio",
        "The fraction of time in which the cgroup's CPU quota stopped it.",
        0.01,
    ),
    "cgroup_memory_percent": (
        "cgroup_memory_ratio",
        "The used fraction of the cgroup's memory limit.",
        0.01,
    ),
    "cpu_frequency_mhz": ("cpu_frequency_hertz", "The processor's clock frequency.", 1e6),
}
"""By runtime metric: the gauge's name after `node_`, its help text, and the scale to its unit."""
_PRESSURE_RESOURCES = "cpu", "memory", "io"


def collect_node_metrics(nodes: Sequence[pb.NodeStatus]) -> Iterator[Metric]:
    connected_nodes = [node for node in nodes if node.state != "gone"]
    yield build_metric_family(
        "node_state",
        "1 for the node's current state.",
        "node state",
        ((node.name, node.state, 1) for node in nodes),
    )
    yield build_metric_family(
        "node_quarantined",
        "1 while the node is quarantined and receives no tasks.",
        "node",
        ((node.name, node.quarantined) for node in nodes),
    )
    yield build_metric_family(
        "node_avoided",
        "1 while the node receives tasks only if no healthy node is ready.",
        "node",
        ((node.name, node.avoided) for node in nodes),
    )
    yield build_metric_family(
        "node_hedged_attempts_total",
        "Attempts that were late, and so were also sent to another node.",
        "node",
        ((node.name, node.hedged_attempt_count) for node in nodes),
    )
    yield build_metric_family(
        "node_failed_probes_total",
        "Known-answer probes that the node failed.",
        "node",
        ((node.name, node.failed_probe_count) for node in nodes),
    )
    yield build_metric_family(
        "node_bundle_refused",
        "1 while the node cannot load a bundle.",
        "node",
        ((node.name, bool(node.error)) for node in connected_nodes),
    )
    yield build_metric_family(
        "node_round_trip_seconds",
        "Round-trip time of the node's latest ping.",
        "node",
        ((node.name, node.round_trip_s) for node in connected_nodes),
    )
    yield from _collect_runtime_metrics(connected_nodes)


def _collect_runtime_metrics(nodes: Sequence[pb.NodeStatus]) -> Iterator[Metric]:
    runtimes = [(node.name, decode_runtime(node)) for node in nodes]
    for key, (name, help_text, scale) in _RUNTIME_GAUGES.items():
        rows = ((node, runtime[key] * scale) for node, runtime in runtimes if key in runtime)
        yield build_metric_family(f"node_{name}", help_text, "node", rows)
    yield build_metric_family(
        "node_pressure_ratio",
        "The fraction of time in which a process on the host was stalled on the resource.",
        "node resource",
        (
            (node, resource, runtime[key] / 100)
            for node, runtime in runtimes
            for resource in _PRESSURE_RESOURCES
            if (key := f"{resource}_pressure_percent") in runtime
        ),
    )
    yield build_metric_family(
        "node_throttling",
        "1 while a Raspberry Pi's firmware sets the flag.",
        "node flag",
        (
            (node, *flag_state)
            for node, runtime in runtimes
            for flag_state in decode_throttling_flags(runtime).items()
        ),
    )

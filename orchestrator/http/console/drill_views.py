"""Converts a recorded injection back to the terms in which a drill is requested."""

from orchestrator.core.injections import HazardInjection
from pipelines.kinds import Kind, Mode


def get_hazard(injection: HazardInjection) -> tuple[str, Mode | None]:
    """Return the kind of `injection` and, for a node or a link, its mode."""
    if injection.on_node:
        return Mode(injection.kind).kind, Mode(injection.kind)
    return Kind.SINGULAR_PIPELINE if injection.kind == "singular" else injection.kind, None


def describe_drill(injection: HazardInjection) -> str:
    kind, mode = get_hazard(injection)
    hazard = f"{kind} ({mode})" if mode else kind
    return f"{hazard.replace('_', ' ')} on {injection.subject}"


def build_end_request(injection: HazardInjection) -> dict[str, object]:
    """Return the body of the `POST /api/v1/drills` that ends `injection`."""
    kind, mode = get_hazard(injection)
    target_key = "node" if injection.on_node else "machine"
    return {"kind": kind, "how": mode, target_key: injection.subject, "duration_s": 0}

"""The stored names of shadow machines: `machine@policy`. No other machine or node name has an `@`.

Code that reads a history has only these names. A running gateway uses `Machine.is_shadow`.
"""

UNGUARDED_SHADOW = "witness"
"""The suffix of the shadow with no guard and no failover, whose tasks verify a hazard's effect."""


def format_shadow_name(machine: str, policy: str) -> str:
    return f"{machine}@{policy}"


def is_shadow_name(name: str) -> bool:
    return "@" in name


def get_base_name(name: str) -> str:
    """Return the name of the machine that the shadow `name` copies; any other name is unchanged."""
    return name.partition("@")[0]

"""Detects a channel that two sensors or devices supply, in one message or in alternate messages.

A channel may move to a new path, as when a topic contains the lot. It is ambiguous once it returns
to a path that it left, because then both paths are being published.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pipelines.errors import InputError

_MEMORY_S = 600.0
"""How long a path that was left, or a persistent conflict, is remembered."""
_MAX_REMEMBERED_ORIGINS = 32
_MAX_LABEL_DISTANCE = 64
"""A label may be a recipe or a message id, so it conflicts only within this many values."""
_PERSISTENT_CONFLICT_COUNT = 3


class Origin(NamedTuple):
    path: str
    devices: tuple[str, ...]
    labels: tuple[str, ...]


@dataclass
class _History:
    current: Origin
    value_count: int = 0
    left_devices: dict[Origin, float] = field(default_factory=dict)
    """The time at which each origin, without its labels, was left."""
    left_labels: dict[Origin, float] = field(default_factory=dict)
    """The `value_count` at which each origin was left."""
    conflict: str = ""
    conflict_count: int = 0
    ambiguous_until: float = -math.inf


class ChannelOrigins:
    def __init__(self, fields: Sequence[str], silence_s: float) -> None:
        self._fields, self._silence_s = fields, silence_s
        self._histories: dict[int, _History] = {}

    def register_origins(self, origins: Mapping[int, list[Origin]], now: float) -> bool:
        """Register one message's `origins` by field, and return whether a field has moved.

        Raises `InputError` while one of the fields is ambiguous.
        """
        has_moved, conflict = False, ""
        for field_index, field_origins in origins.items():
            if (history := self._histories.get(field_index)) is None:
                history = self._histories[field_index] = _History(field_origins[0])
            for index, origin in enumerate(field_origins):
                history.value_count += 1
                if origin != history.current:
                    has_moved |= self._move_field(field_index, origin, index > 0, now)
            if now < history.ambiguous_until:
                conflict = conflict or history.conflict
        if conflict:
            raise InputError(conflict)
        return has_moved

    def _move_field(self, field_index: int, origin: Origin, in_message: bool, now: float) -> bool:
        """Make `origin` the current one. Return whether more than its labels changed."""
        history = self._histories[field_index]
        previous, history.current = history.current, origin
        device, previous_device = origin._replace(labels=()), previous._replace(labels=())
        memory_s = max(_MEMORY_S, self._silence_s)
        if has_moved := device != previous_device:
            is_conflict = in_message or now - history.left_devices.get(device, -math.inf) < memory_s
            _record_departure(history.left_devices, previous_device, now)
        else:
            distance = history.value_count - history.left_labels.get(origin, -math.inf)
            is_conflict = distance <= _MAX_LABEL_DISTANCE
            _record_departure(history.left_labels, previous, history.value_count)
        if is_conflict:
            history.conflict_count = 1 + history.conflict_count * (now < history.ambiguous_until)
            is_persistent = history.conflict_count >= _PERSISTENT_CONFLICT_COUNT
            history.ambiguous_until = now + (memory_s if is_persistent else self._silence_s)
            history.conflict = _format_conflict(self._fields[field_index], previous, origin)
        return has_moved


def _record_departure(left_origins: dict[Origin, float], origin: Origin, left_at: float) -> None:
    left_origins.pop(origin, None)
    left_origins[origin] = left_at
    if len(left_origins) > _MAX_REMEMBERED_ORIGINS:
        del left_origins[next(iter(left_origins))]


def _format_conflict(name: str, first: Origin, second: Origin) -> str:
    first, second = sorted([first, second])
    if first.path != second.path:
        return (
            f"{name!r} is ambiguous: it matches both {first.path[-150:]!r} and "
            f"{second.path[-150:]!r}. Narrow `topic` to one machine, or give more of the path "
            "under `tags`"
        )
    names = [{*origin.devices, *origin.labels} for origin in (first, second)]
    first_name, second_name = (min(own - other, default="") for own, other in (names, names[::-1]))
    example = f"{first_name or second_name}.{first.path.rpartition('/')[2]}"
    return (
        f"{name!r} is ambiguous: it is sent for both {first_name!r} and {second_name!r}. "
        f"Select one with `machine`, or under `tags`, as in {example!r}"
    )

"""Selects one machine's values from messages that several machines share."""

from fognode.sources.payload_walker import MatchedValue
from pipelines.data.file_rows import format_machine_mismatch
from pipelines.data.name_matching import normalize_name
from pipelines.errors import InputError


class MachineFilter:
    def __init__(self, machine: str, is_explicit: bool) -> None:
        """`is_explicit` is true if `machine` is the source's setting, not the machine's name."""
        self.machine, self._is_explicit = normalize_name(machine), is_explicit
        self.is_named = False
        """Whether a `machine` key has ever named the machine."""
        self.is_device = False
        """Whether a key such as `device` has ever named it."""

    def select_values(self, values: list[MatchedValue]) -> list[MatchedValue]:
        """Return the `values` that name this machine or none.

        Raises `InputError` if `machine` keys have named only others, and none was selected.
        """
        if not any(
            scope.devices or scope.labels or scope.machine is not None
            for _, _, _, scope, _, _ in values
        ):
            return values
        machines = {value.scope.machine for value in values} - {None}
        machine_names = {normalize_name(str(machine)) for machine in machines}
        self.is_named |= self.machine in machine_names
        if machine_names and not (self._is_explicit or self.is_named):
            raise InputError(format_machine_mismatch(sorted(machine_names), self.machine))
        devices = [_list_devices(value) for value in values]
        own_devices = {
            names for names in set(devices) if self.machine in map(normalize_name, names)
        }
        self.is_device |= bool(own_devices)
        return [
            value
            for value, names in zip(values, devices, strict=True)
            if self._is_selected(value, not names or names in own_devices)
        ]

    def _is_selected(self, value: MatchedValue, may_be_own_device: bool) -> bool:
        if value.scope.machine is not None:
            return normalize_name(value.scope.machine) == self.machine
        if may_be_own_device or value.match.identifiers:
            return True
        return not (self.is_device or (self._is_explicit and value.scope.devices))


def _list_devices(value: MatchedValue) -> tuple[str, ...]:
    scope = value.scope
    is_tag_name = value.is_named_tag and len(scope.labels) == 1
    return scope.devices if is_tag_name else scope.devices + scope.labels

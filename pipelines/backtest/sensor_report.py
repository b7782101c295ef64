"""Describes each sensor's normal range and sensitivity, for a backtest and for a model card."""

from pipelines.backtest.sensitivity import DETECTION_RATE, ChannelSensitivity, Sensitivity
from pipelines.formatting import format_count
from pipelines.guard.guard import Guard
from pipelines.reporting.document import Cell, Quantity, Table

_MAX_NAMED_CONFUSIONS = 3
_VISIBLE_ROW_COUNT = 15


def build_sensor_table(guard: Guard, sensitivity: Sensitivity) -> Table:
    """Return a row per channel. The last column appears only if an offset passes as a fault."""
    measured = {each.channel: each for each in sensitivity.channels}
    audit = guard.bundle.manifest.audit
    exclusions = dict.fromkeys(audit.counters, "Not monitored: a counter")
    exclusions |= dict.fromkeys(audit.dead_sensors, "Not monitored: dead in training")
    rows: list[list[Cell]] = []
    for name, low, high in zip(guard.bundle.channels, *guard.get_normal_ranges(), strict=True):
        channel = measured.get(name)
        rows.append(
            [
                name,
                *Quantity.from_range(float(low), float(high)),
                Quantity(channel.increase, signed=True) if channel and channel.increase else None,
                Quantity(-channel.decrease) if channel and channel.decrease else None,
                exclusions.get(name) or _describe_channel(channel, name in audit.angles),
            ]
        )
    header = ["Sensor", "Normal from", "Normal to", "Increase", "Decrease", "Note"]
    column_count = len(header) if any(row[-1] for row in rows) else len(header) - 1
    caption = "Each sensor's normal range, in its own unit."
    if sensitivity.window_count:
        caption = (
            "Each sensor's normal range, and the smallest lasting increase and decrease that it "
            f"reveals, in its own unit. Each change was added to "
            f"{format_count(sensitivity.window_count, 'healthy window')}, and turned at least "
            f"{DETECTION_RATE:.0%} of them into unknown or a fault."
        )
    rows = [row[:column_count] for row in rows]
    return Table(
        caption, header[:column_count], rows, headline=True, visible_row_count=_VISIBLE_ROW_COUNT
    )


def _describe_channel(channel: ChannelSensitivity | None, is_angle: bool) -> str:
    if channel is None:
        return "Not measured"
    notes = ["An angle"] if is_angle else []
    if confusion := channel.confusion:
        notes.append(
            f"{Quantity(confusion.offset, signed=True)} passes as “{confusion.fault}” in "
            f"{confusion.rate:.0%} of windows"
        )
    sizes = {"increase": channel.increase, "decrease": channel.decrease}
    if directions := [direction for direction, size in sizes.items() if size is None]:
        notes.append(f"No tried {' or '.join(directions)} was revealed")
    return ". ".join(notes)


def describe_confusions(sensitivity: Sensitivity) -> list[str]:
    """Return a warning if an offset in one sensor passes as a known fault, else nothing."""
    examples = [
        f"{each.channel} {Quantity(each.confusion.offset, signed=True)} as “{each.confusion.fault}”"
        for each in sensitivity.channels
        if each.confusion
    ]
    if not examples:
        return []
    remainder = len(examples) - _MAX_NAMED_CONFUSIONS
    listing = ", ".join(examples[:_MAX_NAMED_CONFUSIONS])
    listing += f" and {remainder} more" if remainder > 0 else ""
    return [
        "An offset in one sensor can pass as a known fault, with a trusted status: "
        f"{listing}. When that fault is reported, check the "
        "sensor's calibration too."
    ]

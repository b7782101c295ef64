"""Input size limits. Data is held in memory, so sizes are checked before it is loaded."""

import re
from collections.abc import Iterable
from string.templatelib import Template

from pipelines.errors import InputError

MAX_BYTES = 500_000_000
MAX_VALUES = 100_000_000
MAX_CHANNELS = 4_096
MAX_CLASSES = 100


def check_bytes(size_bytes: int) -> None:
    if size_bytes > MAX_BYTES:
        raise InputError(
            f"the data is {size_bytes / 1e6:,.0f} MB, and the limit is {MAX_BYTES / 1e6:g} MB. "
            "Use a shorter period or fewer sensors."
        )


def check_names(names: Iterable[str]) -> None:
    """Reject control characters, which can inject terminal commands and are invalid in XML."""
    if invalid_name := next(filter(re.compile(r"[\0-\x08\x0e-\x1f\x7f]").search, names), None):
        raise InputError(f"the name {invalid_name[:60]!r} contains a control character. Rename it.")


def check_shape(
    row_count: int, channel_count: int, fix_hint: str | Template = "Use a shorter period."
) -> None:
    if channel_count > MAX_CHANNELS:
        raise InputError(
            f"the data has {channel_count:,} channels, and the limit is {MAX_CHANNELS:,}. "
            "Use one column per sensor and one row per time step."
        )
    if row_count * channel_count > MAX_VALUES:
        raise InputError(
            t"the data has {row_count * channel_count:,} values, "
            t"and the limit is {MAX_VALUES:,}. {fix_hint}"
        )

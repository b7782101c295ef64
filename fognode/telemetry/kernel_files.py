"""Reads numbers from Linux's /proc and /sys, where any file may be absent or unreadable."""

import math
import re
from pathlib import Path


def read_text(path: Path) -> str:
    """Return the stripped contents of `path`, or "" if it cannot be read."""
    try:
        return path.read_bytes().decode(errors="replace").strip()
    except OSError:
        return ""


def read_number(path: Path, prefix: str = "", base: int = 10) -> float:
    """Return the integer after the first line start that matches the regex `prefix`, or NaN."""
    digits = "[0-9a-f]+" if base == 16 else r"-?\d+"
    match = re.search(f"^{prefix}({digits})", read_text(path), re.MULTILINE)
    return float(int(match[1], base)) if match else math.nan


def read_pressure_s(resource: str) -> float:
    """Return the total time for which some process was stalled on `resource`."""
    return read_number(Path("/proc/pressure", resource), "some .*total=") / 1e6

"""Each limit in docs/limits.md equals the constant or field constraint that its row names."""

import pkgutil
import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
ROWS = re.findall(r"^\| [^|]+ \| ([\d,.]+) ?(\w*) \|.* `([\w.]+:[\w.]+)` \|$", PAGE, re.MULTILINE)
UNITS = {"": 1, "s": 1, "MB": 10**6, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


def resolve_limit(name):
    """Return the constant `module:NAME`, or the upper bound of the field `module:Model.field`."""
    if "." not in name.partition(":")[2]:
        return pkgutil.resolve_name(name)
    model, _, field = name.rpartition(".")
    constraints = pkgutil.resolve_name(model).model_fields[field].metadata
    (bound,) = (
        getattr(rule, key)
        for rule in constraints
        for key in ("le", "max_length")
        if hasattr(rule, key)
    )
    return bound


@pytest.mark.parametrize(("value", "unit", "name"), ROWS)
def test_documented_limit_equals_constant(value, unit, name):
    assert float(value.replace(",", "")) * UNITS[unit] == resolve_limit(name)


def test_row_pattern_matches_every_table_row():
    assert len(ROWS) == len(re.findall(r"^\| (?!What )", PAGE, re.MULTILINE)) > 0

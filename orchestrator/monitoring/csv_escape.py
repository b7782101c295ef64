"""Prevents CSV injection: a spreadsheet must not evaluate user text as a formula."""

import re

_FORMULA_PATTERN = re.compile(r"[\t\r]|\s*[=+@-]")
_NEGATIVE_NUMBER_PATTERN = re.compile(r"-\d+(\.\d+)?")


def escape_formula(text: str) -> str:
    """Prefix `text` with `'` if it starts a formula. A negative number, such as `-1`, is kept."""
    return (
        f"'{text}"
        if _FORMULA_PATTERN.match(text) and not _NEGATIVE_NUMBER_PATTERN.fullmatch(text)
        else text
    )

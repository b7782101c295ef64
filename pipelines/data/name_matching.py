"""Matches column and class names, ignoring case, underscores and whitespace."""

import difflib
import re
import unicodedata
from collections.abc import Sequence

from pipelines.errors import InputError, Setting


def normalize_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def split_words(name: str) -> list[str]:
    """Return the normalized words of `name`, also splitting `camelCase`."""
    return re.findall(r"[^\W_]+", normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


def find_name_index(query: str, names: Sequence[str]) -> int | None:
    """Return the index of `query` in `names`, or None. An exact match takes precedence."""
    if query in names:
        return names.index(query)
    key = normalize_name(query)
    return next((index for index, name in enumerate(names) if normalize_name(name) == key), None)


def find_name_indices(queries: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Return the index in `names` of each query, or None where there is no match.

    A name that matches one query exactly is not a normalized match for any other.
    """
    exact_indices = {name: index for index, name in reversed(list(enumerate(names)))}
    query_set = set(queries)
    if query_set <= exact_indices.keys():
        return [exact_indices[name] for name in queries]
    normalized_indices = {
        normalize_name(name): exact_indices[name]
        for name in reversed(names)
        if name not in query_set
    }
    return [
        exact_indices[name]
        if name in exact_indices
        else normalized_indices.pop(normalize_name(name), None)
        for name in queries
    ]


def find_missing_names(expected: Sequence[str], names: Sequence[str]) -> list[str]:
    indices = find_name_indices(expected, names)
    return [name for name, index in zip(expected, indices, strict=True) if index is None]


def require_name_index(
    query: str, names: Sequence[str], setting: Setting | str, kind: str = "column"
) -> int:
    index = find_name_index(query, names)
    if index is None:
        close_matches = difflib.get_close_matches(query, names, n=1)
        fix_hint = (
            f"Did you mean {close_matches[0]!r}?"
            if close_matches
            else f"Choose from {format_list(names)}."
        )
        raise InputError(t"{setting} names the {kind} {query!r}, which does not exist. {fix_hint}")
    return index


def match_channels(channels: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return the index in `names` of each of `channels`. Raise `InputError` if one is missing."""
    indices = [index for index in find_name_indices(channels, names) if index is not None]
    if len(indices) < len(channels):
        missing_names = find_missing_names(channels, names)
        raise InputError(
            f"the bundle needs {format_list(missing_names)}, "
            f"but the data has only {format_list(names)}. "
            "Add or rename the columns; use an empty column for a removed sensor."
        )
    return indices


def build_channel_names(channel_count: int) -> tuple[str, ...]:
    """Return the default channel names: `ch0`, `ch1` and so on."""
    return tuple(f"ch{index}" for index in range(channel_count))


def get_natural_sort_key(name: str) -> list[tuple[int, str]]:
    """Return a key that sorts `run 2` before `run 10`."""
    return [
        (int(digits or -1), text)
        for digits, text in re.findall(r"(\d{1,18})|(\D+)", normalize_name(name))
    ]


def format_list(names: Sequence[str], max_count: int = 12) -> str:
    text = ", ".join(repr(name[:60]) for name in names[:max_count])
    return text + (f" and {len(names) - max_count:,} more" if len(names) > max_count else "")

"""Validates the labels that a client sends for a task, and matches them to its classes."""

import difflib
from collections.abc import Sequence

from fognode.wire.errors import PlantError
from fognode.wire.limits import MAX_ID_LENGTH
from pipelines.data.labels import find_healthy_names
from pipelines.data.name_matching import find_name_index, format_list, normalize_name

_MISSPELLING_SIMILARITY = 0.7
"""The minimum `difflib` ratio of a misspelling. One wrong letter in four gives 0.75."""


def normalize_labels(
    labels: Sequence[str], classes: Sequence[str], window_count: int, *, allow_new_classes: bool
) -> list[str]:
    """Return one label per window, spelt as in `classes`. Other labels are kept as new classes.

    Unless `allow_new_classes` is set, a new class that resembles one of `classes` is rejected.
    """
    if len(labels) not in (1, window_count):
        raise PlantError(
            "bad_labels",
            f"the task has {window_count} windows: give one label each or one for all, "
            f"not {len(labels)}",
        )
    normalized = {}
    for label in dict.fromkeys(labels):
        if len(label) > MAX_ID_LENGTH:
            raise PlantError(
                "bad_labels", f"a label has at most {MAX_ID_LENGTH} characters, not {len(label)}"
            )
        index = find_name_index(label, classes)
        if index is None:
            _validate_new_class(label, classes, allow_new_classes)
        normalized[label] = label.strip() if index is None else classes[index]
    return [normalized[label] for label in labels] * (window_count // len(labels))


def _validate_new_class(label: str, classes: Sequence[str], allow_new_classes: bool) -> None:
    if label.strip().casefold() in ("", "nan", "none"):
        raise PlantError("bad_labels", "a label is missing: give every window's class")
    if label.isdigit() and not any(map(str.isdigit, classes)):
        raise PlantError(
            "bad_labels",
            f"give classes by name, not by number: the task has {format_list(classes)}",
        )
    if not allow_new_classes and (similar_class := _find_similar_class(label, classes)):
        raise PlantError(
            "bad_labels",
            f"the bundle has no class {label!r}. Did you mean {similar_class!r}? "
            "If it is a new class, pass allow_new_classes=True",
        )


def _find_similar_class(label: str, classes: Sequence[str]) -> str | None:
    """Return the class that `label` probably misspells or, like `OK` for `healthy`, renames."""
    class_by_key = {normalize_name(name): name for name in classes}
    keys = difflib.get_close_matches(
        normalize_name(label), class_by_key, n=1, cutoff=_MISSPELLING_SIMILARITY
    )
    if keys:
        return class_by_key[keys[0]]
    healthy_names = find_healthy_names(classes, None) if find_healthy_names([label], None) else []
    return next(iter(healthy_names), None)

"""Resolves the model's class names, and validates their order against the reference's labels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipelines.arrays import Ints
from pipelines.data import name_matching
from pipelines.data.dataset import Dataset
from pipelines.data.labels import find_healthy_class
from pipelines.errors import InputError, Setting

_MAJORITY_Z_SCORE = 2
_MIN_SKILL_SCORE = 0.1
"""The minimum mean recall, on a scale from 0 (chance) to 1 (no errors)."""
_MIN_HEALTHY_RECALL = 0.8
_CLASSES_FIX_HINT = t"List its classes in output order with {Setting('classes')}."


def resolve_class_names(
    dataset: Dataset,
    confusion_matrix: Ints,
    declared_classes: Sequence[str | int],
    provided_classes: Sequence[str],
) -> tuple[tuple[str, ...], str]:
    """Return the class names in output order, and a phrase that says where they came from.

    `confusion_matrix` has the shape (reference classes, model outputs).
    """
    class_count = confusion_matrix.shape[1]
    if provided_classes:
        unique_count = len({name_matching.normalize_name(name) for name in provided_classes})
        if not class_count == len(provided_classes) == unique_count:
            raise InputError(
                t"{Setting('classes')} must give {class_count} different names, one per class; got "
                t"{name_matching.format_list(provided_classes)}."
            )
        return tuple(provided_classes), "as provided"
    default_names = tuple(map(str, declared_classes or range(class_count)))
    if any(isinstance(name, str) for name in declared_classes) or None not in _find_class_indices(
        dataset, default_names
    ):
        return (
            default_names,
            "as declared by the model" if declared_classes else "as numbered by the labels",
        )
    if len(dataset.classes) != class_count:
        raise InputError(
            t"it scores {class_count} classes without naming them, and the reference has "
            t"{len(dataset.classes)}: {name_matching.format_list(dataset.classes)}. "
            t"{_CLASSES_FIX_HINT}"
        )
    majority_predictions = _find_majority_predictions(confusion_matrix)
    if sorted(majority_predictions.values()) != list(range(class_count)):
        raise InputError(
            t"it does not name its classes, and its predictions on the reference do not determine "
            t"the order of {name_matching.format_list(dataset.classes)}. {_CLASSES_FIX_HINT}"
        )
    order = sorted(majority_predictions, key=majority_predictions.__getitem__)
    return tuple(dataset.classes[true_class] for true_class in order), "as inferred from the labels"


def relabel_dataset(dataset: Dataset, classes: Sequence[str]) -> tuple[Dataset, Ints]:
    """Return `dataset` labelled with `classes`, and the new index of each of its classes.

    A class that occurs in `dataset` keeps its spelling there.
    """
    assert dataset.y is not None
    indices = _find_class_indices(dataset, classes)
    if unmatched := [
        name
        for name, class_index in zip(dataset.classes, indices, strict=True)
        if class_index is None
    ]:
        fix_hint = t"label their rows 'unknown' to exclude them"
        if len(dataset.classes) == 1:
            fix_hint = (
                t"give {Setting('label')}, or name the class of the whole reference with "
                t"{Setting('healthy')}"
            )
        raise InputError(
            t"its classes are {name_matching.format_list(classes)}, but the reference has "
            t"{name_matching.format_list(unmatched)}. If only the names differ, list the "
            t"reference's names in output order with {Setting('classes')}; otherwise {fix_hint}."
        )
    if name_matching.find_name_index("unknown", classes) is not None:
        raise InputError(
            t"the class name 'unknown' is reserved. Rename the class with {Setting('classes')}."
        )
    class_names = list(classes)
    for name in dataset.classes:
        if (class_index := name_matching.find_name_index(name, classes)) is not None:
            class_names[class_index] = name
    healthy = None if dataset.healthy is None else indices[dataset.healthy]
    model_healthy = _find_healthy_class(dataset, class_names)
    if model_healthy is not None and model_healthy not in indices:
        raise InputError(
            f"the reference has no window of {class_names[model_healthy]!r}. Add healthy data."
        )
    read_options = dataset.read_options.model_copy(
        update={"healthy": None if healthy is None else class_names[healthy]}
    )
    index_map = np.array(indices)
    y = index_map[dataset.y]
    return replace(
        dataset, y=y, classes=tuple(class_names), healthy=healthy, read_options=read_options
    ), index_map


def check_better_than_chance(classes: Sequence[str], confusion_matrix: Ints) -> None:
    """Raise `InputError` if the labels imply another class order, or if recall is too low.

    `confusion_matrix` is (true, predicted), with both axes in the order of `classes`.
    """
    mismatches = {
        true_class: predicted
        for true_class, predicted in _find_majority_predictions(confusion_matrix).items()
        if predicted != true_class
    }
    for _ in confusion_matrix:  # Keep only the classes that form a cycle.
        mismatches = {
            true_class: predicted
            for true_class, predicted in mismatches.items()
            if predicted in mismatches
        }
    if mismatches and len(set(mismatches.values())) == len(mismatches):
        order = list(classes)
        for true_class, predicted in mismatches.items():
            order[predicted] = classes[true_class]
        raise InputError(
            t"its classes were assumed to be {name_matching.format_list(classes)}, but its "
            t"predictions on the reference imply another order. "
            t"Use {Setting('classes', ','.join(order))}, or {Setting('anyway', True)}."
        )
    present = confusion_matrix.any(1)
    recall = np.mean(confusion_matrix.diagonal()[present] / confusion_matrix.sum(1)[present])
    if present.sum() == 1 and recall < _MIN_HEALTHY_RECALL:
        only_class = classes[int(present.argmax())]
        raise InputError(
            t"the whole reference is assumed to be {only_class!r}, but the model predicts that "
            t"class for only {recall:.0%} of it. If it contains faults, give their labels with "
            t"{Setting('label')}. Otherwise check {Setting('classes')} and {Setting('channels')}, "
            t"or add {Setting('anyway', True)}."
        )
    chance = 1 / present.sum()
    if chance < 1 and recall < chance + _MIN_SKILL_SCORE * (1 - chance):
        raise InputError(
            t"it performs at chance level on the reference (mean recall {recall:.2f}, chance "
            t"{chance:.2f}). Usually its scaling was omitted from the export, or its channels are "
            t"in another order: export it with its preprocessing, or give {Setting('channels')}. "
            t"To import it unchanged, add {Setting('anyway', True)}."
        )


def _find_class_indices(dataset: Dataset, classes: Sequence[str]) -> list[int | None]:
    """Return the index in `classes` of each of `dataset.classes`, or None where it is absent.

    Unlabelled data has the single class `healthy`, which matches any name of a healthy class.
    """
    indices = [name_matching.find_name_index(name, classes) for name in dataset.classes]
    if indices == [None] and dataset.classes == ("healthy",):
        return [_find_healthy_class(dataset, classes)]
    return indices


def _find_healthy_class(dataset: Dataset, classes: Sequence[str]) -> int | None:
    return find_healthy_class(classes, dataset.read_options.model_copy(update={"healthy": None}))


def _find_majority_predictions(confusion_matrix: Ints) -> dict[int, int]:
    """Map each true class to the prediction, if any, of a significant majority of its windows."""
    totals = confusion_matrix.sum(1)
    is_significant = 2 * confusion_matrix.max(1) - totals > _MAJORITY_Z_SCORE * np.sqrt(totals)
    return {
        int(true_class): int(confusion_matrix[true_class].argmax())
        for true_class in np.flatnonzero(is_significant)
    }

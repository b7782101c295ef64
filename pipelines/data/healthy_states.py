"""Merges several labels that all mean no fault, such as the states `0,2,240`, into one class."""

from pipelines.data import name_matching
from pipelines.data.dataset import ReadOptions
from pipelines.data.labels import Categorical

DEFAULT_HEALTHY_CLASS = "healthy"


def merge_healthy_states(
    label: Categorical, read_options: ReadOptions
) -> tuple[Categorical, ReadOptions, list[str]]:
    """Return `label` with its healthy states as one class, the options to store, and notes.

    The states are a comma-separated list in `read_options.healthy`, unless that whole text is a
    label. Without such a list they are `read_options.healthy_states`, which a bundle stores.
    """
    healthy, states = read_options.healthy, read_options.healthy_states
    if healthy and "," in healthy and name_matching.find_name_index(healthy, label.names) is None:
        states = tuple(filter(None, map(str.strip, healthy.split(","))))
        healthy = DEFAULT_HEALTHY_CLASS
    elif healthy != DEFAULT_HEALTHY_CLASS:
        states = ()
    indices = [name_matching.find_name_index(state, label.names) for state in states]
    if all(index is None for index in indices):
        return label, read_options, []
    names = [
        DEFAULT_HEALTHY_CLASS if index in indices else name
        for index, name in enumerate(label.names)
    ]
    note = f"The labels {name_matching.format_list(states)} form the class {healthy!r}."
    if absent_states := name_matching.find_missing_names(states, label.names):
        note += f" No row has the label {name_matching.format_list(absent_states)}."
    return (
        Categorical.from_raw_codes(label.codes, names),
        read_options.model_copy(update={"healthy": healthy, "healthy_states": states}),
        [note],
    )

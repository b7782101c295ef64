"""Encodes raw label values as classes, and identifies the healthy class."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pipelines.arrays import Ints
from pipelines.data import name_matching
from pipelines.data.dataset import ReadOptions

MISSING_CODE = -1
HEALTHY_NAMES = (
    *("healthy", "normal", "ok", "good", "nominal", "conforming", "pass", "baseline"),
    *("none", "no fault", "no failure", "no defect", "fault free"),
)
FAULT_COLUMN_PATTERN = re.compile(
    r"fault|fail|anomal|defect|alarm|leak|error|broken|attack|att.?flag"
)


@dataclass(frozen=True)
class Categorical:
    """A categorical column. Each code is an index into `names`, or `MISSING_CODE`."""

    codes: Ints
    names: tuple[str, ...]

    @classmethod
    def from_values(cls, values: NDArray[Any]) -> Self:
        distinct, codes = np.unique(values, return_inverse=True)
        if distinct.dtype.kind == "f":
            return cls.from_raw_codes(
                codes, ["" if np.isnan(value) else str(value) for value in distinct]
            )
        return cls.from_raw_codes(codes, distinct.astype(str).tolist())

    @classmethod
    def from_raw_codes(cls, codes: Ints, spellings: Sequence[str]) -> Self:
        """Merge equivalent `spellings` (`Worn`, `worn `; `1`, `1.0`) under the most
        frequent one.
        """
        cleaned = [re.sub(r"^(-?\d+)[.,]0+$", r"\1", spelling.strip()) for spelling in spellings]
        keys = [name_matching.normalize_name(name).removesuffix(".") for name in cleaned]
        counts = np.bincount(codes[codes != MISSING_CODE], minlength=len(cleaned))
        name_by_key = {keys[i]: cleaned[i] for i in np.argsort(counts, kind="stable") if cleaned[i]}
        sorted_keys = sorted(
            name_by_key, key=lambda key: (name_matching.get_natural_sort_key(key), key)
        )
        code_by_key = {key: code for code, key in enumerate(sorted_keys)}
        new_codes = np.array([*(code_by_key.get(key, MISSING_CODE) for key in keys), MISSING_CODE])
        return cls(new_codes[codes], tuple(name_by_key[key] for key in sorted_keys))


def find_healthy_class(classes: Sequence[str], read_options: ReadOptions) -> int | None:
    """Return the index of `read_options.healthy`, else of the only healthy name or only class."""
    if read_options.healthy is not None:
        return name_matching.find_name_index(read_options.healthy, classes)
    candidates = find_healthy_names(classes, read_options.label) or classes
    return classes.index(candidates[0]) if len(candidates) == 1 else None


def find_healthy_names(classes: Sequence[str], label_column: str | None) -> list[str]:
    """Return the names in `classes` that mean healthy.

    `0`, `false` and `no` count if `label_column` is a name like `fault`, but not like `passed`.
    """
    healthy_names: Sequence[str] = HEALTHY_NAMES
    if FAULT_COLUMN_PATTERN.search(name_matching.normalize_name(label_column or "")):
        healthy_names = (*healthy_names, "0", "false", "no")
    return [name for name in classes if " ".join(name_matching.split_words(name)) in healthy_names]

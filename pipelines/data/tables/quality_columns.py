"""Finds a table's columns of quality codes, and removes the values whose quality is not usable."""

import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd

from pipelines.data import name_matching
from pipelines.data.dataset import ReadOptions
from pipelines.data.quality_codes import Quality, QualityDecoder
from pipelines.errors import InputError, Message, Setting

_QUALITY_WORDS_PATTERN = r"(?:(?:tag|data|opc|value) )?(?:quality|qual|validity|valid|qc)"
_STATUS_WORDS_PATTERN = r"(?:status|sts|flags?|q)"
_CODE_SUFFIX_PATTERN = r"(?: (?:code|flag))?"
QUALITY_PATTERN = rf"(?:{_QUALITY_WORDS_PATTERN}|{_STATUS_WORDS_PATTERN}){_CODE_SUFFIX_PATTERN}"
_MAX_DISTINCT_CODES = 64


def mask_unusable_values(
    columns: Mapping[str, pd.Series], codes: pd.Series, read_options: ReadOptions
) -> tuple[dict[str, pd.Series], list[str]]:
    """Return `columns` with nulls wherever `codes` is bad or unknown, and notes on the codes."""
    name = str(codes.name)
    indices, distinct_codes = codes.factorize()
    decoder = QualityDecoder(read_options.good_quality)
    qualities = decoder.classify_codes(list(distinct_codes), name)
    is_usable = np.array([*(quality.is_usable for quality in qualities), True])[indices]
    if decoder.unknown_codes and not is_usable.any():
        raise InputError(
            t"no code in the quality column {name!r} is known to be good: "
            t"{name_matching.format_list(decoder.unknown_codes)}. Name the good ones with "
            t"{Setting('good_quality')} A,B, or add {Setting('ignore', name)}."
        )
    notes = decoder.format_notes()
    if is_usable.all():
        return dict(columns), notes
    note = f"Column {name!r} marks {(~is_usable).sum():,} of {len(codes):,} rows as not good."
    return {key: cells.where(is_usable) for key, cells in columns.items()}, [note, *notes]


def find_wide_quality_columns(
    frame: pd.DataFrame, candidates: Sequence[str], reserved_names: Collection[str]
) -> tuple[dict[str, str | None], list[str]]:
    """Return each quality column among `candidates` with its sensor, or None for all, and notes.

    A sensor's quality column has its name and a suffix, such as `flow_quality`, or is one of
    several that each follow their sensor. `reserved_names` are never quality columns.
    """
    words = {name: " ".join(name_matching.split_words(name)) for name in candidates}
    unprefixed = [
        name for name in candidates if re.fullmatch(rf"{QUALITY_PATTERN}(?: \d+)?", words[name])
    ]
    sensor_by_quality: dict[str, str | None] = {}
    notes: list[str] = []
    for index, name in enumerate(candidates):
        if name in reserved_names or not re.search(rf"\b{QUALITY_PATTERN}\b", words[name]):
            continue
        if name in unprefixed:
            follows_sensor = index > 0 and candidates[index - 1] not in unprefixed
            is_paired = len(unprefixed) > 1 or words[name].startswith("sts")
            sensor = candidates[index - 1] if follows_sensor and is_paired else None
        elif (sensor := find_described_sensor(name, candidates)) is None:
            continue
        qualities = _classify_distinct_codes(frame[name], name)
        if _is_quality_column(frame[name], words[name], qualities, sensor is not None):
            sensor_by_quality[name] = sensor
        elif Quality.BAD in qualities.values() and Quality.GOOD in qualities.values():
            notes.append(
                Message(
                    t"Column {name!r} is not used as the quality of the readings. "
                    t"If it is that, add {Setting('quality', name)}."
                )
            )
    return sensor_by_quality, notes


def find_described_sensor(quality_name: str, names: Sequence[str]) -> str | None:
    """Return the one of `names` that `quality_name` is named after, as in `flow.Quality`."""
    words = " ".join(name_matching.split_words(quality_name))
    match = re.fullmatch(rf"(.+?) {QUALITY_PATTERN}|{QUALITY_PATTERN} (.+)", words)
    if match is None:
        return None
    stem = match[1] or match[2]
    return next(
        (
            name
            for name in names
            if " ".join(name_matching.split_words(name)) in (stem, f"{stem} value")
        ),
        None,
    )


def _classify_distinct_codes(cells: pd.Series, name: str) -> dict[str, Quality]:
    codes = cells.astype("str").fillna("").unique().tolist()
    if len(codes) > _MAX_DISTINCT_CODES:
        return {}
    return dict(zip(codes, QualityDecoder().classify_codes(codes, name), strict=True))


def _is_quality_column(
    cells: pd.Series, words: str, qualities: Mapping[str, Quality], has_sensor: bool
) -> bool:
    """Return whether `cells` are quality codes, and not a machine's state or a product's grade."""
    if not qualities:
        return False
    if re.search(r"\bvalid(?:ity)?\b", words) or (
        has_sensor and re.search(rf"\b(?:{_QUALITY_WORDS_PATTERN}|sts)\b", words)
    ):
        return True
    good_codes = [code.lower() for code, quality in qualities.items() if quality is Quality.GOOD]
    has_opc_code = any(code.removesuffix(".0") == "192" for code in good_codes)
    is_integer = cells.dropna().astype("str").str.fullmatch(r"-?\d+(?:\.0)?").all()
    return bool(has_opc_code and is_integer) or (has_sensor and "good" in good_codes)

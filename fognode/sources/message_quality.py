"""Applies the quality fields of MQTT messages to their values."""

import itertools
from collections.abc import Sequence
from typing import Any

from fognode.sources.payload_walker import QualityField
from pipelines.data.dataset import ReadOptions
from pipelines.data.quality_codes import Quality, QualityDecoder
from pipelines.errors import InputError

OPC_DA_GOOD = 192
_MIN_OPC_UA_NOT_GOOD = 1 << 30
_SIEMENS_CODES = range(4)
_BAD_PREFIXES = ("bad", "uncertain", "false")
_MAX_STORED_CODES = 16


class MessageQuality:
    def __init__(self, read_options: ReadOptions) -> None:
        self.decoder = QualityDecoder(read_options.good_quality)
        self._quality_key = read_options.quality
        self.observed_codes: list[int] = []
        """The first integer codes, which determine whether 0 is good. Spools store them."""
        self.has_unknown_code = False
        """Whether a value was masked for an unknown code. The caller resets it."""

    def observe_codes(self, codes: Sequence[int]) -> None:
        self._classify_codes(codes, "quality")

    def mask_value(self, value: Any, qualities: Sequence[QualityField]) -> Any:
        """Return `value`, a scalar or a list, with None wherever a quality is not usable."""
        for key, code, describes_value in qualities:
            codes = code if isinstance(code, list) else [code]
            if not (describes_value or all(self._is_code(key, item) for item in codes)):
                continue
            value_count = len(value) if isinstance(value, list) else 1
            if len(codes) not in (1, value_count):
                raise InputError(f"it has {len(codes)} quality codes for {value_count} values")
            is_usable = [quality.is_usable for quality in self._classify_codes(codes, key)]
            if not all(is_usable):
                value = (
                    [
                        item if keep else None
                        for item, keep in zip(value, itertools.cycle(is_usable))
                    ]
                    if isinstance(value, list)
                    else None
                )
        return value

    def _is_code(self, key: str, value: object) -> bool:
        """Return whether `value`, beside a row's channels, is a quality code and no measurement."""
        name = key.lower()
        if key == self._quality_key or isinstance(value, bool):
            return True
        try:
            number = float(value)  # type: ignore[arg-type]
        except TypeError, ValueError, OverflowError:
            return name in ("q", "quality") or str(value).lower().startswith(_BAD_PREFIXES)
        if name.startswith("quality") and OPC_DA_GOOD in (number, *self.observed_codes):
            return True
        if name == "qc":
            return type(value) is int and value in _SIEMENS_CODES
        return name != "q" and abs(number) >= _MIN_OPC_UA_NOT_GOOD

    def _classify_codes(self, codes: Sequence[Any], key: str) -> list[Quality]:
        distinct_codes = list({str(code): code for code in codes}.values())
        if key.lower() != "qc":
            for code in distinct_codes:
                if (
                    str(code).isdecimal()
                    and len(str(code)) < 11
                    and int(code) not in self.observed_codes
                ):
                    self.observed_codes = [*self.observed_codes, int(code)][:_MAX_STORED_CODES]
        qualities = self.decoder.classify_codes(distinct_codes, key)
        self.has_unknown_code |= Quality.UNKNOWN in qualities
        quality_by_code = dict(zip(map(str, distinct_codes), qualities, strict=True))
        return [quality_by_code[str(code)] for code in codes]

"""The one model of quality codes for files, MQTT and OPC UA. Needs only the base install.

It covers words and OPC UA status names, booleans, validity flags, FactoryTalk's status letters,
OPC DA and PROFIBUS PA bytes, and OPC UA status codes. Any other code is `Quality.UNKNOWN`. Its
value is not used, and the caller reports the code, so that no such value is silently good.
"""

import enum
import re
from collections.abc import Iterable, Sequence

from pipelines.data import name_matching
from pipelines.errors import Hint, Message, Setting


class Quality(enum.Enum):
    GOOD = enum.auto()
    UNCERTAIN = enum.auto()
    """A current measurement with a warning, such as out of range. Masking it could hide a fault."""
    BAD = enum.auto()
    """Not a current measurement: a failure, or an initial, stale or substitute value."""
    UNKNOWN = enum.auto()

    @property
    def is_usable(self) -> bool:
        return self in (Quality.GOOD, Quality.UNCERTAIN)


_QUALITY_BY_WORD_PATTERN = {
    Quality.GOOD: r"|good.*|ok|okay|valid|normal|true|g|gut",
    Quality.UNCERTAIN: (
        r"uncertain(?:nonspecific|sensornotaccurate|e(?:ngineering)?u(?:nits)?exceeded|subnormal)?"
        r"|(?:hi|high|lo|low){0,2}(?:alarm|warning)?"
    ),
    Quality.BAD: (
        r"(?:bad|uncertain|error|stale|invalid|notconnected|comm).*|.*(?:fail|failure|timeout)"
        r"|false|disabled|offline|nodata|outofservice|questionable|doubtful|suspect|substituted"
        r"|schlecht|[besud]"
    ),
}
"""Tried in order, on a code in lower case without separators. FactoryTalk writes E, S, U and D."""

_TRUE_KEYS: tuple[int | str, ...] = (1, "true", "yes")
_FALSE_KEYS: tuple[int | str, ...] = (0, "false", "no")
_SCHEME_BY_FIELD_PATTERN: dict[str, dict[int | str, Quality]] = {
    r"(?:.* )?(?:valid|validity|good|ok|success)(?: flag)?": (
        dict.fromkeys(_TRUE_KEYS, Quality.GOOD) | dict.fromkeys(_FALSE_KEYS, Quality.BAD)
    ),
    r"(?:.* )?(?:invalid|bad|error|questionable)(?: flag)?": (
        dict.fromkeys(_TRUE_KEYS, Quality.BAD) | dict.fromkeys(_FALSE_KEYS, Quality.GOOD)
    ),
    "qc": {0: Quality.BAD, 1: Quality.UNCERTAIN, 2: Quality.GOOD, 3: Quality.GOOD},  # Siemens.
}
"""Codes whose meaning depends on the name of their column or key."""

_GOOD_BYTES = range(0x80, 0xE0)
"""OPC DA's good codes start at 0xC0, and those of PROFIBUS PA and WinCC at 0x80."""
_UNCERTAIN_BYTES = frozenset([*range(0x40, 0x44), *range(0x50, 0x5C)])
_BAD_CODES = frozenset([*range(0x04, 0x24), *range(0x44, 0x50), 500])
"""OPC DA's bad codes, the last usable, substitute and initial values, and Sparkplug's stale."""
_OPC_UA_UNCERTAIN_MEASUREMENTS = frozenset([0x4000, 0x4093, 0x4094, 0x4095])
"""The upper 16 bits of Uncertain, and of its SensorNotAccurate, EngineeringUnitsExceeded and
SubNormal."""
_OPC_UA_INFO_BITS = range(0x400, 0x800)
_MAX_REPORTED_CODES = 16
_MAX_CODE_LENGTH = 200


class QualityDecoder:
    """Classifies the codes of one column or live source, and records those to report.

    The decoder has state because 0 is good in OPC UA, but bad in OPC DA and as a flag. It is good
    until a code from one of the other schemes has been observed.
    """

    def __init__(self, good_codes: Iterable[object] = ()) -> None:
        """`good_codes` are the user's. If some are numbers, 0 is good only if it is one."""
        self._good_keys = frozenset(map(_normalize_code, good_codes))
        has_numbers = any(isinstance(key, int) for key in self._good_keys)
        self._zero_quality = Quality.BAD if has_numbers else Quality.GOOD
        self._reported_codes: dict[Quality, dict[str, None]] = {
            Quality.UNCERTAIN: {},
            Quality.UNKNOWN: {},
        }

    @property
    def unknown_codes(self) -> tuple[str, ...]:
        """The first distinct codes that were classified as `Quality.UNKNOWN`."""
        return tuple(self._reported_codes[Quality.UNKNOWN])

    def classify_codes(self, codes: Sequence[object], field_name: str = "") -> list[Quality]:
        """Return the quality of each of `codes`: a number, a boolean, text, or None for good.

        `field_name` is the column or key that holds them. It gives a flag its meaning: 1 is good
        in `Validity`, and bad in `error`.
        """
        keys = list(map(_normalize_code, codes))
        field_words = " ".join(name_matching.split_words(field_name))
        schemes = _SCHEME_BY_FIELD_PATTERN.items()
        scheme = next((item for pattern, item in schemes if re.fullmatch(pattern, field_words)), {})
        if not scheme:
            for key in keys:
                self._update_zero_quality(key)
        qualities = []
        for code, key in zip(codes, keys, strict=True):
            if key in self._good_keys:
                quality = Quality.GOOD
            elif key in scheme:
                quality = scheme[key]
            elif isinstance(key, str):
                quality = _classify_word(key)
            else:
                quality = _classify_number(key) if key else self._zero_quality
            reported = self._reported_codes.get(quality)
            if reported is not None and len(reported) < _MAX_REPORTED_CODES:
                reported[str(code)[:_MAX_CODE_LENGTH]] = None
            qualities.append(quality)
        return qualities

    def format_notes(self) -> list[str]:
        """Return messages for the user about the uncertain and the unknown codes so far."""
        notes: list[str] = []
        if uncertain_codes := list(self._reported_codes[Quality.UNCERTAIN]):
            notes.append(
                f"Values with the quality {name_matching.format_list(uncertain_codes)} are used."
            )
        if self.unknown_codes:
            hint = Hint(t" Name the good codes with {Setting('good_quality')}.")
            notes.append(
                Message(
                    t"The quality {name_matching.format_list(self.unknown_codes)} is not a known "
                    t"code, so its values are missing.{hint}"
                )
            )
        return notes

    def _update_zero_quality(self, key: int | str) -> None:
        if isinstance(key, str) or self._zero_quality is Quality.BAD:
            return
        if _is_good_byte(key):
            self._zero_quality = Quality.BAD
        elif 0 < key < _OPC_UA_INFO_BITS.start:
            self._zero_quality = Quality.UNKNOWN


def classify_opc_ua_status(status_code: int) -> Quality:
    """Return the quality of an OPC UA status code, which may be a signed 32-bit integer."""
    upper_bits = status_code >> 16 & 0xFFFF
    if upper_bits < 0x4000:
        return Quality.GOOD
    return Quality.UNCERTAIN if upper_bits in _OPC_UA_UNCERTAIN_MEASUREMENTS else Quality.BAD


def _normalize_code(code: object) -> int | str:
    """Return `code` as an integer, or else as lower-case text without separators.

    Text that ends in a hexadecimal code, such as `OK (0x0)`, is that code.
    """
    text = "" if code is None else name_matching.normalize_name(str(code)[:_MAX_CODE_LENGTH])
    if match := re.fullmatch(r"(-?\d+)(?:[.,]0*)?", text):
        return int(match[1])
    if match := re.fullmatch(r"(?:.*\()?(?:0x|16#)([0-9a-f]+)\)?", text):
        return int(match[1], 16)
    return re.sub(r"[\W_]", "", text) if re.search(r"[a-z]", text) else text


def _classify_word(key: str) -> Quality:
    patterns = _QUALITY_BY_WORD_PATTERN.items()
    return next(
        (quality for quality, pattern in patterns if re.fullmatch(pattern, key)), Quality.UNKNOWN
    )


def _classify_number(code: int) -> Quality:
    if _is_good_byte(code):
        return Quality.GOOD
    if code in _UNCERTAIN_BYTES:
        return Quality.UNCERTAIN
    if code in _BAD_CODES:
        return Quality.BAD
    if not -(1 << 31) <= code < 1 << 32:
        return Quality.UNKNOWN
    upper_bits, lower_bits = divmod(code, 1 << 16)
    has_opc_ua_layout = lower_bits in _OPC_UA_INFO_BITS or lower_bits == 0
    # OPC HDA's flags are single upper bits over a DA byte, which is bad if it is 0.
    is_opc_hda = 0 < upper_bits < 0x4000 and upper_bits.bit_count() == 1
    quality = classify_opc_ua_status(code)
    if quality is Quality.BAD or (has_opc_ua_layout and not is_opc_hda):
        return quality
    return Quality.UNKNOWN


def _is_good_byte(code: int) -> bool:
    """Return whether `code` is in `_GOOD_BYTES`, apart from OPC HDA's flags in its upper bits."""
    return 0 < code < 1 << 30 and code & 0xFFFF in _GOOD_BYTES

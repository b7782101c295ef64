"""Input errors, and messages that refer to a setting without spelling it for one front end.

A message is written as a template string, such as `t"Use a smaller {Setting('window')}."`. Its
text shows each setting as a command-line flag. Other front ends call `Message.render` with their
own spelling. To add context, interpolate the error or message into another template string: an
f-string keeps only the text.
"""

import json
import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from string.templatelib import Template, convert
from typing import Literal, Self

_FLAG_NAMES = {
    "period_s": "period",
    "machine": "machine-column",
    "quality": "quality-column",
    "missing_values": "missing-value",
    "exclude_periods": "exclude-period",
    "counter_columns": "counter-column",
    "angle_columns": "angle-column",
}
_COLUMN_SETTINGS = frozenset({"label", "ignore", "machine", "group"})


@dataclass(frozen=True)
class Setting:
    """A reference to a user setting by its Python keyword, with an optional suggested value."""

    name: str
    value: str | float | bool | None = None


@dataclass(frozen=True)
class Hint:
    """Optional advice, which is omitted for a front end that lacks one of its settings."""

    template: Template


type SettingFormatter = Callable[[Setting], str | None]
"""Returns a front end's spelling of a setting, or None if the front end lacks the setting."""

type _Part = str | Setting | list[_Part]
"""A nested list holds the parts of a `Hint`."""


def format_flag(setting: Setting) -> str:
    """Return `setting` as a command-line flag, followed by its value if it has one."""
    flag = "--" + _FLAG_NAMES.get(setting.name, setting.name.replace("_", "-"))
    match setting.value:
        case None | bool():
            return flag
        case str(text) if setting.name in _COLUMN_SETTINGS or not text.isprintable():
            return f"{flag} {text!r}"
        case str(text):
            return f"{flag} {shlex.quote(text)}"
        case number:
            return f"{flag} {number:g}"


class Message(str):
    """A string that keeps the `Setting` references of the template that it was built from."""

    _parts: list[_Part]

    def __new__(cls, source: str | Template | list[_Part]) -> Self:
        parts = source if isinstance(source, list) else list(_iter_parts(source))
        message = super().__new__(cls, _render_parts(parts, format_flag))
        message._parts = parts
        return message

    def render(self, format_setting: SettingFormatter) -> str:
        """Return the text with each setting spelled by `format_setting`.

        Where `format_setting` returns None, the enclosing `Hint` is omitted. Outside a hint, such
        a setting is shown as its command-line flag.
        """
        return _render_parts(self._parts, format_setting)

    def to_json(self) -> str:
        return json.dumps(self._parts, default=vars)

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(json.loads(text, object_hook=lambda fields: Setting(**fields)))


class InputError(ValueError):
    """Invalid input or usage. The message names the cause and the fix."""

    def __init__(self, message: str | Template) -> None:
        self.message = Message(message)
        super().__init__(self.message)


class TooFewRowsError(InputError):
    """The data has too few rows for one window. A live source may treat this as normal."""


class MalformedRowsError(InputError):
    """The table's `rows`, numbered from 1, cannot be parsed. A live source may skip them."""

    def __init__(self, message: str | Template, rows: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.rows = [int(row) for row in rows]


class MachineStoppedError(InputError):
    """No row is usable: the machine was stopped or, in training, the rows have no labels.

    A live source may treat this as normal.
    """


def _iter_parts(
    value: object, conversion: Literal["a", "r", "s"] | None = None, spec: str = ""
) -> Iterator[_Part]:
    match value:
        case Template():
            for item in value:
                if isinstance(item, str):
                    yield item
                else:
                    yield from _iter_parts(item.value, item.conversion, item.format_spec)
        case InputError():
            yield from value.message._parts
        case Message():
            yield from value._parts
        case Hint():
            yield list(_iter_parts(value.template))
        case Setting():
            yield value
        case _:
            yield format(convert(value, conversion), spec)


def _render_parts(parts: list[_Part], format_setting: SettingFormatter) -> str:
    text = ""
    for part in parts:
        if isinstance(part, str):
            text += part
        elif isinstance(part, Setting):
            text += format_setting(part) or format_flag(part)
        elif all(format_setting(item) for item in part if isinstance(item, Setting)):
            text += _render_parts(part, format_setting)
    return text

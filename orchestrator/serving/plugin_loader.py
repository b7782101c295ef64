"""Loads built-in and user classes that are named as `module:Class`."""

import contextlib
import pkgutil
import sys
import traceback
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipelines.errors import InputError
from pipelines.formatting import format_suggestion


@dataclass(frozen=True)
class Plugin:
    name: str
    path: str
    """The class, as `module:Class`."""
    search_directory: Path | None = None
    """Appended to `sys.path`, so that a user's `pipelines/` in it cannot shadow Fogward's."""

    def load_class(self) -> Any:
        if self.search_directory and str(self.search_directory) not in sys.path:
            sys.path.append(str(self.search_directory))
        try:
            return pkgutil.resolve_name(self.path)
        except Exception as error:  # Importing runs the user's code.
            raise InputError(
                f"{self.path} cannot be loaded ({error!r}). Its module must be installed or be "
                f"in {self.search_directory}, and must not share a name with a Fogward package."
            ) from error


def load_user_class(
    name: str, builtin_names: Collection[str], required_method: str, search_directory: Path | None
) -> type | None:
    """Return the class `name`, or None if it is in `builtin_names`.

    Raises `ValueError`, as a pydantic validator must, if `name` is unknown or the class lacks
    `required_method`.
    """
    if name in builtin_names:
        return None
    if ":" not in name:
        raise ValueError(
            f"{format_suggestion(name, builtin_names)} Name a custom class as module:Class."
        )
    cls: type = Plugin(name, name, search_directory).load_class()
    if not callable(getattr(cls, required_method, None)):
        raise ValueError(f"{name} has no method `{required_method}`")
    return cls


@contextlib.contextmanager
def wrap_plugin_errors(plugin_name: str) -> Iterator[None]:
    """Convert errors in user code to `InputError`, whose exit status is not a failed gate's."""
    try:
        yield
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise InputError(
            f"{plugin_name} raised {error!r} at {frame.filename}:{frame.lineno}"
        ) from error

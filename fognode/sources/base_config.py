"""Plant file settings that all external systems share: paths, URLs and credentials."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo, model_validator

from pipelines.errors import InputError


def _resolve_config_path(path: Path, info: ValidationInfo) -> Path:
    """Resolve `path` against the directory `info.context`. The host that uses it expands `~`."""
    is_home_relative = str(path).startswith("~")
    return (
        path.expanduser()
        if info.context is None
        else path
        if is_home_relative
        else info.context / path
    )


ConfigPath = Annotated[Path, AfterValidator(_resolve_config_path)]


class BaseConfig(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        hide_input_in_errors=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
    )


class Credentials(BaseConfig):
    """Refers to the password indirectly, since the plant file is copied to agents and backups."""

    user: str | None = None
    password_file: ConfigPath | None = None
    password_env: str | None = None

    @model_validator(mode="after")
    def _validate_password_source(self) -> Self:
        if self.password_file and self.password_env:
            raise ValueError("set password_file or password_env, not both")
        if (self.password_file or self.password_env) and not self.user:
            raise ValueError("a password needs a user: set `user`")
        return self

    def read_password(self) -> str | None:
        if self.password_env:
            return read_secret_variable(self.password_env)
        return read_secret_file(self.password_file) if self.password_file else None


def read_secret_variable(name: str) -> str:
    if name not in os.environ:
        raise InputError(f"the settings name the environment variable {name}, which is not set")
    return os.environ[name]


def read_secret_file(path: Path) -> str:
    """Return the text at `path`, without a byte order mark or a trailing line ending."""
    try:
        return path.expanduser().read_text("utf-8-sig").rstrip("\r\n")
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise InputError(f"cannot read {path}: {cause}") from None


def validate_url(url: str, schemes: Collection[str]) -> str:
    if "@" in url:
        raise ValueError("remove the credentials from the URL: set user and password_file")
    parts = urlsplit(url)
    if parts.scheme not in schemes or not parts.hostname or parts.port == 0:
        raise ValueError(
            f"the URL must be {' or '.join(f'{scheme}://HOST:PORT' for scheme in schemes)}"
        )
    return url

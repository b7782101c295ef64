"""Loads a YAML file into a pydantic model. Errors give the line and the closest valid value."""

import contextlib
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from pipelines.errors import InputError
from pipelines.formatting import format_suggestion

MAX_BYTES = 1_000_000
MAX_NODES = 1_000_000
"""The limit on keys and values, counted with every alias expanded."""


class NestedFieldError(ValueError):
    """A model validator's error that is reported at the line of `key`, a field of that model."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def read_settings_file[Model: BaseModel](
    path: Path, model: type[Model], base_directory: Path | None = None
) -> Model:
    """Return the content of `path` as `model`, or raise `InputError`.

    Validators receive `base_directory` as their context. It defaults to the parent of `path`.
    """
    with path.open("rb") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES:,} bytes, the limit for a settings file")
    try:
        content = _parse_yaml(text.decode("utf-8-sig"))
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise InputError(f"{path}, line {line}: not valid YAML: {error.problem}.{hint}") from error
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not YAML in UTF-8: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold `key: value` lines")
    try:
        return model.model_validate(content, context=base_directory or path.resolve().parent)
    except ValidationError as error:
        # A misspelt key is also reported as a missing one. The unknown key is more useful.
        first_error = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        raise InputError(_format_validation_error(path, content, model, first_error)) from error


def _parse_yaml(text: str) -> Any:
    yaml = YAML()
    if (root := yaml.compose(text)) is None:
        return None
    pending_nodes: list[Node] = [root]
    for _ in range(MAX_NODES):
        node = pending_nodes.pop()
        if isinstance(node, MappingNode):
            pending_nodes += itertools.chain(*node.value)
        elif isinstance(node, SequenceNode):
            pending_nodes += node.value
        if not pending_nodes:
            return yaml.constructor.construct_document(root)
        if len(pending_nodes) > MAX_NODES:
            break
    raise ValueError(f"its aliases repeat over {MAX_NODES:,} values")


def _format_validation_error(
    path: Path, content: Any, model: type[BaseModel], detail: ErrorDetails
) -> str:
    key_path, context = [key for key in detail["loc"] if key != "[key]"], detail.get("ctx", {})
    match detail["type"]:
        case "extra_forbidden" | "invalid_key":
            problem = (
                f"the key {format_suggestion(key_path[-1], _get_valid_keys(model, key_path[:-1]))}"
            )
        case "literal_error" | "enum":
            problem = format_suggestion(
                detail["input"], re.findall(r"'([^']+)'", context["expected"])
            )
        case "missing":
            problem = "this key is required"
        case "tuple_type":
            problem = "this must be a list, such as [a, b]"
        case "model_type" | "dict_type":
            problem = "this must hold `key: value` lines, indented under it"
        case "path_type":
            problem = "this must be the path of a file or a directory"
        case "value_error":
            problem = str(context["error"])
            if isinstance(context["error"], NestedFieldError):
                key_path.append(context["error"].key)
        case _:
            problem = detail["msg"].replace("Input", "this")
    dotted_path = ".".join(key for key in key_path if isinstance(key, str))
    return f"{path}, line {_find_line_number(content, key_path)}, at {dotted_path}: {problem}"


def _get_valid_keys(model: type[BaseModel], key_path: Sequence[str | int]) -> list[str]:
    annotation: Any = model
    for key in key_path:
        annotation = _strip_optional(annotation)
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            annotation = annotation.model_fields[str(key)].annotation
        else:  # A sequence or a mapping, of which `key` selects an item.
            annotation = get_args(annotation)[1 if get_origin(annotation) is dict else 0]
    return list(_strip_optional(annotation).model_fields)


def _strip_optional(annotation: Any) -> Any:
    """Return `T` for `T | None`, and any other `annotation` unchanged."""
    return get_args(annotation)[0] if type(None) in get_args(annotation) else annotation


def _find_line_number(content: Any, key_path: Sequence[str | int]) -> int:
    """Return the line, from 1, of the deepest key of `key_path` that `content` has."""
    line: int = content.lc.line
    with contextlib.suppress(AttributeError, LookupError, TypeError):
        for key in key_path:
            line = content.lc.data[key][0]
            content = content[key]
    return line + 1

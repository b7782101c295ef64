"""Finds the values in a JSON document that match a field, each with the metadata that applies."""

import contextlib
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fognode.sources import scalar_parsing
from fognode.sources.tag_matching import Match, PathNode, TagMatcher, split_identifier
from pipelines.data import name_matching
from pipelines.errors import InputError

MAX_ENTRIES = 50_000
"""The limit on JSON objects and rows in a message. A channel's array counts as one."""
_MAX_TEXT_LENGTH = 200
_MAX_TEXT_COUNT = 16

type _Children = list[tuple[PathNode, Any]]


class QualityField(NamedTuple):
    key: str
    code: Any
    describes_value: bool
    """True beside a tag's value. Beside a row's channels, a number may be a measurement."""


@dataclass(frozen=True, slots=True)
class Scope:
    """The metadata of the objects that enclose a value."""

    times: tuple[Any, ...] = ()
    """Candidate timestamps, in order of precedence."""
    machine: str | None = None
    group: str | None = None
    devices: tuple[str, ...] = ()
    """The values of keys such as `device` and `host`."""
    labels: tuple[str, ...] = ()
    """The values of keys such as `id` and `name`, which may also identify only the message."""
    tag_nodes: tuple[PathNode, ...] = ()
    """The paths that a value has by its tag names."""
    qualities: tuple[QualityField, ...] = ()
    texts: tuple[str, ...] = ()
    """The text values of other keys, one of which may name the device if no known key does."""

    def get_identifiers(self) -> set[str]:
        texts = *(self.devices or self.texts), *self.labels, self.machine or ""
        return {part for text in texts for part in split_identifier(text)}


class MatchedValue(NamedTuple):
    entry_index: int
    """Shared by the values of one row or tag."""
    match: Match
    node: PathNode
    scope: Scope
    value: Any
    is_named_tag: bool


@dataclass
class PayloadWalker:
    """Walks one message."""

    matcher: TagMatcher
    channel_count: int
    values: list[MatchedValue] = field(default_factory=list)
    has_other_tags: bool = False
    """Whether the message names a device or a tag, so that it may be meant for another reader."""
    _entry_count: int = 0
    _object_count: int = 0

    def visit_entry(self, value: Any, node: PathNode, scope: Scope) -> None:
        """Visit `value` as a new row or tag."""
        self._entry_count += 1
        self._check_size(self._entry_count)
        self._visit_value(value, node, scope, self._entry_count)

    def visit_tag(self, value: Any, node: PathNode, scope: Scope) -> None:
        """Visit `value`, a scalar or a list of scalars, as the tag at `node`."""
        value_count = len(self.values)
        self.visit_entry(value, node, scope)
        self.values[value_count:] = [
            matched._replace(is_named_tag=True) for matched in self.values[value_count:]
        ]

    def _visit_value(self, value: Any, node: PathNode, scope: Scope, entry_index: int) -> None:
        if isinstance(value, dict):
            self._visit_object(value, node, scope, entry_index)
        elif not (value and isinstance(value, list)):
            self._visit_leaf(value, node, scope, entry_index)
        elif isinstance(value[0], dict) or (node.is_topic and isinstance(value[0], list)):
            has_entries = self._is_entry_list(value, node)
            for index, item in enumerate(value):
                if has_entries:
                    self.visit_entry(item, node, scope)
                else:
                    self._visit_value(
                        item, node.get_element(index, is_optional=True), scope, entry_index
                    )
        else:
            self._visit_array(value, node, scope, entry_index)

    def _visit_object(
        self, content: dict[str, Any], node: PathNode, scope: Scope, entry_index: int
    ) -> None:
        self._object_count += 1
        self._check_size(self._object_count)
        children = [(node.get_child(key), value) for key, value in content.items()]
        scope = _extend_scope(scope, node, children)
        self.has_other_tags |= bool(scope.devices or scope.labels)
        if self.matcher.has_compound_tags and (
            texts := [
                value[:_MAX_TEXT_LENGTH]
                for child, value in children
                if isinstance(value, str) and not (child.role or child.matches)
            ][:_MAX_TEXT_COUNT]
        ):
            scope = replace(scope, texts=(*texts, *scope.texts)[:_MAX_TEXT_COUNT])
        sibling_qualities = {
            child.quality_target: QualityField("quality", value, describes_value=True)
            for child, value in children
            if child.quality_target
        }
        named_scope = scope
        if scope.tag_nodes or scope.qualities:
            qualities = tuple(item._replace(describes_value=False) for item in scope.qualities)
            named_scope = replace(scope, tag_nodes=(), qualities=qualities)
        for child, value in children:
            child_scope = scope if child.is_optional else named_scope
            if sibling_qualities and (
                quality := sibling_qualities.get(name_matching.normalize_name(child.key))
            ):
                child_scope = replace(child_scope, qualities=(*child_scope.qualities, quality))
            self._visit_value(value, child, child_scope, entry_index)

    def _is_entry_list(self, items: list[Any], node: PathNode) -> bool:
        """Return whether `items` are rows or tags, as opposed to parts such as a meter's phases."""
        if node.element_indices:
            return False
        if node.is_topic or node.is_optional:
            return True
        return any(node.get_child(key).role in ("time", "value") for key in items[0])

    def _visit_array(
        self, items: list[Any], node: PathNode, scope: Scope, entry_index: int
    ) -> None:
        """Visit the elements that a pattern selects or, if there are none, `items` as one value."""
        match_count = len(self.values)
        for parent in (node, *scope.tag_nodes):
            for index in parent.element_indices:
                if index < len(items):
                    element = parent.get_element(index, is_optional=False)
                    self._visit_leaf(items[index], element, scope, entry_index, parent is not node)
        if len(self.values) == match_count:
            self._visit_leaf(items, node, scope, entry_index)
        if len(self.values) == match_count and node.is_topic and not node.matches:
            if len(items) != self.channel_count:
                raise InputError(f"a row has {len(items)} values, not {self.channel_count}")
            self.values += [
                MatchedValue(
                    entry_index,
                    Match(index, frozenset(), (0, False, False), 2),
                    node,
                    scope,
                    item,
                    False,
                )
                for index, item in enumerate(items)
            ]

    def _visit_leaf(
        self, value: Any, node: PathNode, scope: Scope, entry_index: int, is_named_tag: bool = False
    ) -> None:
        nodes = (*scope.tag_nodes, node) if node.is_optional else (node,)
        best: tuple[Match, PathNode] | None = None
        for candidate in nodes:
            for match in candidate.matches:
                if not match.identifiers or match.identifiers <= scope.get_identifiers():
                    if best is None or match.specificity > best[0].specificity:
                        best = match, candidate
                    break
                self.has_other_tags = True
        if best:
            is_named_tag |= best[1] is not node
            self.values.append(MatchedValue(entry_index, *best, scope, value, is_named_tag))
        elif node.role is None or node.is_optional:
            self.matcher.record_path(nodes[0])

    def _check_size(self, count: int) -> None:
        if count > MAX_ENTRIES:
            raise InputError(f"it is over the limit of {MAX_ENTRIES:,} entries: split it")


def _extend_scope(scope: Scope, node: PathNode, children: _Children) -> Scope:
    """Return `scope` with the metadata in `children`, the members of the object at `node`."""
    fields = _list_metadata(children, is_timed=bool(scope.times))
    if not fields:
        return scope
    fields.sort(key=lambda item: item[0].precedence)
    machine, group = scope.machine, scope.group
    times, devices, labels, qualities = list[Any](), list[str](), list[str](), list[QualityField]()
    for child, value in fields:
        if child.role == "quality":
            if (code := _get_quality_code(child.key, value)) is not None:
                qualities.append(QualityField(child.key, code, describes_value=True))
        elif child.role == "time":
            times.append(value)
        elif child.role in ("machine", "group") or _is_identifier(child, value):
            if value is None:
                continue
            text = str(value)[:_MAX_TEXT_LENGTH]
            if child.role == "machine":
                machine = text
            elif child.role == "group":
                group = text
            else:
                (devices if child.role == "device" else labels).append(text)
    has_value = bool(labels) and any(child.is_optional for child, _ in children)
    return Scope(
        (*times, *scope.times),
        machine,
        group,
        (*scope.devices, *devices),
        (*scope.labels, *labels),
        tuple(map(node.get_child, labels)) if has_value else scope.tag_nodes,
        (*scope.qualities, *qualities),
        scope.texts,
    )


def _list_metadata(children: _Children, is_timed: bool) -> _Children:
    """Return the metadata in `children`, and in the objects among them that hold no tag's value."""
    fields, other_objects = [], []
    for child, value in children:
        if not isinstance(value, dict) or child.role == "quality":
            if child.role not in (None, "value", "container", "metadata"):
                fields.append((child, value))
                is_timed |= child.role == "time"
        elif child.role in ("metadata", "device"):
            members = [(child.get_child(key), item) for key, item in value.items()]
            fields += _list_metadata(members, is_timed=True)
            if child.key == "tags" and not any(member.matches for member, _ in members):
                device = child.get_child("device")  # Telegraf's tags all identify the series.
                fields += [
                    (device, item)
                    for member, item in members
                    if member.role is None and isinstance(item, str)
                ]
        else:
            other_objects.append([(child.get_child(key), item) for key, item in value.items()])
    for members in other_objects:
        if not any(member.role == "value" for member, _ in members):
            fields += [
                (member, item)
                for member, item in members
                if member.role in ("machine", "group")
                or (member.role == "time" and not is_timed and _is_time(item))
            ]
    return fields


def _is_identifier(node: PathNode, value: object) -> bool:
    if isinstance(value, int):
        return node.role == "device" or node.key.lower().endswith("id")
    return isinstance(value, str)


def _is_time(value: object) -> bool:
    with contextlib.suppress(InputError):
        return scalar_parsing.parse_time_us(value) is not None
    return False


def _get_quality_code(key: str, value: Any) -> Any:
    """Return the code in `value`, or None. `status` counts only if it is an OPC UA status."""
    if isinstance(value, dict):
        return value.get("Code", value.get("Symbol"))
    if key.lower() != "status":
        return value
    if isinstance(value, int):
        return value if value >= 1 << 30 else None
    return value if str(value).startswith(("Bad", "Uncertain")) else None

"""Matches the path of a value in a message to a channel.

A path is the topic's levels, followed by the JSON keys, array indices and tag name that lead to the
value. A channel's pattern is its `tags` entry or, if it has none, its name. A pattern matches the
end of a path, and may omit generic keys such as `fields` and `value`. Its leading parts may instead
be identifiers that the message states beside the value, such as a device name.
"""

import difflib
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from pipelines.data import name_matching
from pipelines.errors import InputError

type KeyRole = Literal[
    "time", "machine", "group", "tag", "device", "value", "quality", "metadata", "container"
]

_KEYS_BY_ROLE: dict[KeyRole, str] = {
    "time": "sourcetimestamp timestamp time ts t datetime unixtime servertimestamp receivedat "
    "lastseen",
    "machine": "machine",
    "tag": "tag id name sensor tagname tagid tagpath nodeid displayname topic metric key n",
    "device": "device devicename deviceid devid deveui asset assetid assetname equipment "
    "equipmentid machineid machinename station stationid plc host hostname src mac ieeeaddr "
    "friendlyname slaveid unitid sensorid publisherid datasetwriterid datasetwritername "
    "applicationuri endpointurl line bn",
    "value": "value val v payload body",
    "quality": "quality q qc qualitycode statuscode status success valid isvalid",
    "metadata": "tags meta metadata header headers deviceinfo enddeviceids labels dimensions",
    "container": "values vals fields data d rows samples records readings measurements metrics "
    "items messages batch points datapoints telemetry entries results",
}
"""Within a role, an earlier key takes precedence. Keys are compared without case or separators."""
_OPTIONAL_ROLES = ("value", "container")
_SEPARATOR_PATTERN = re.compile(
    r"[/.\\]|[;#][si]=|\[(?=\d+\])|(?<=\d)\](?=$|[/.\[])|^\[[^\]]+\](?=\w)"
)
"""Separates levels, array indices, and the prefix of an OPC UA node id or an Ignition tag path."""
MAX_NEW_PATHS = 30_000
"""Bounds the time that matching one message takes."""
_MAX_KEY_LENGTH = 500
_MAX_PATH_TOKENS = 64
_MAX_CACHED_NODES = 20_000
_MAX_RECORDED_PATHS = 200


class _Token(NamedTuple):
    text: str
    normalized: str
    is_optional: bool = False


class _Pattern(NamedTuple):
    field: int
    tokens: tuple[_Token, ...]
    is_mapped: bool


class Match(NamedTuple):
    field: int
    identifiers: frozenset[str]
    """The pattern's leading parts that the path lacks. The message must state each of them."""
    specificity: tuple[int, bool, bool]
    """Selects among the fields that match one path: the higher wins."""
    rank: int
    """Selects among the paths that match one field: 0 for a suffix, 1 for the whole path within
    the payload, and 2 if the case matches too."""


def split_identifier(text: str) -> list[str]:
    """Return the normalized parts of the path or identifier `text`."""
    return [token.normalized for token in _tokenize_name(text)]


class PathNode:
    """One path, with its matches. Nodes form a trie, so that each path is matched only once."""

    def __init__(
        self, matcher: TagMatcher, parent: PathNode | None, key: str, tokens: tuple[_Token, ...]
    ) -> None:
        self._matcher, self._parent, self.key = matcher, parent, key
        self._children: dict[object, PathNode] = {}
        self.tokens: tuple[_Token, ...] = (
            (*parent.tokens, *tokens)[-_MAX_PATH_TOKENS:] if parent else tokens
        )
        self._payload_length: int = parent._payload_length + len(tokens) if parent else 0
        self.origin = "/".join(
            token.text for token in self.tokens if not token.is_optional or token.text.isdigit()
        )
        """Identifies the sensor, whichever generic keys enclose its value."""
        self.matches = matcher.find_matches(self.tokens, self._payload_length)
        self.element_indices = matcher.find_element_indices(self.tokens)
        """The indices that a pattern selects, if the value at this path is an array."""
        self.role: KeyRole | None = None
        self.precedence = 0
        self.is_recorded = False
        self.quality_target: str | None = None
        """For a key such as `temp_quality`, the normalized key that it describes."""

    @property
    def is_topic(self) -> bool:
        return self._parent is None

    @property
    def is_optional(self) -> bool:
        return self.role in _OPTIONAL_ROLES

    def get_child(self, key: str) -> PathNode:
        if (child := self._children.get(key)) is None:
            child = self._matcher.create_key_node(self, key[:_MAX_KEY_LENGTH])
            self._cache_child(key, child, len(key))
        return child

    def get_element(self, index: int, *, is_optional: bool) -> PathNode:
        if (child := self._children.get((index, is_optional))) is None:
            token = _Token(str(index), str(index), is_optional)
            child = PathNode(self._matcher, self, f"[{index}]", (token,))
            self._cache_child((index, is_optional), child, 0)
        return child

    def format_path(self) -> str:
        """Return the path within the payload, as a `tags` entry would spell it."""
        if self._parent is None:
            return ""
        prefix = self._parent.format_path()
        return prefix + ("." if prefix and not self.key.startswith("[") else "") + self.key

    def _cache_child(self, key: object, child: PathNode, key_length: int) -> None:
        self._matcher.node_count += 1
        if self._matcher.node_count > self._matcher.max_node_count:
            raise InputError(f"it is over the limit of {MAX_NEW_PATHS:,} different keys: split it")
        if key_length <= _MAX_KEY_LENGTH:
            self._children[key] = child


class TagMatcher:
    def __init__(
        self, fields: Sequence[str], tags: Mapping[str, str], role_keys: Mapping[KeyRole, str]
    ) -> None:
        """`fields` are the names to match. `role_keys` are the training data's column names.

        Raises `InputError` if a key of `tags` is not a field, or two of its values are equal.
        """
        self.fields = tuple(fields)
        self.tags: dict[int, str] = {}
        """The `tags` entry of each field that has one."""
        for name, tag in tags.items():
            if (field := name_matching.find_name_index(name, fields)) is None:
                raise InputError(
                    f"tags has {name!r}; the bundle has {name_matching.format_list(fields)}"
                )
            if tag in self.tags.values():
                raise InputError(f"tags has {tag!r} twice. Give each channel its own tag")
            self.tags[field] = tag
        self._patterns = defaultdict[str, list[_Pattern]](list)
        self._indices = defaultdict[str, set[int]](set)
        for field, name in enumerate(fields):
            tokens = _tokenize_name(self.tags.get(field, name))
            self._patterns[tokens[-1].normalized].append(
                _Pattern(field, tokens, field in self.tags)
            )
            for previous, token in zip((_Token("", ""), *tokens), tokens, strict=False):
                is_index = f"[{token.text}]" in self.tags.get(field, name) or (
                    previous.text and field in self.tags
                )
                if is_index and re.fullmatch(r"[0-9]{1,6}", token.text):
                    self._indices[previous.normalized].add(int(token.text))
        self._roles: dict[str, tuple[KeyRole, int]] = {
            key: (role, precedence)
            for role, keys in _KEYS_BY_ROLE.items()
            for precedence, key in enumerate(keys.split())
        }
        self._roles |= {_compact_key(key): (role, -1) for role, key in role_keys.items()}
        self._exact_role_keys = {*self._roles, *role_keys.values()}
        self.has_compound_tags = any(len(_tokenize_name(tag)) > 1 for tag in self.tags.values())
        self._topics: dict[str, PathNode] = {}
        self.node_count, self.max_node_count = 0, MAX_NEW_PATHS
        self._recent_paths: dict[str, None] = {}

    def get_topic_node(self, topic: str) -> PathNode:
        if self.node_count > _MAX_CACHED_NODES:
            self._topics, self.node_count = {}, 0
        self.max_node_count = self.node_count + MAX_NEW_PATHS
        topic = topic[-_MAX_KEY_LENGTH:]
        if (node := self._topics.get(topic)) is None:
            tokens = tuple(
                token._replace(is_optional=token.normalized == "value")
                for token in _tokenize_name(topic)
            )
            node = self._topics[topic] = PathNode(self, None, topic, tokens)
            self.node_count += 1
        return node

    def create_key_node(self, parent: PathNode, key: str) -> PathNode:
        """Return the node of `key`. A key that is also a field's name loses its role."""
        role, precedence = self._roles.get(_compact_key(key), (None, 0))
        tokens = _tokenize_name(key)
        if role in _OPTIONAL_ROLES:
            tokens = tuple(token._replace(is_optional=True) for token in tokens)
        node = PathNode(self, parent, key, tokens)
        is_field = any(
            len(pattern.tokens) == len(tokens)
            and (pattern.tokens[-1].text == tokens[-1].text or key not in self._exact_role_keys)
            for pattern in self._patterns.get(tokens[-1].normalized, ())
        )
        if is_field:
            return node
        node.role, node.precedence = role, precedence
        if role not in (None, *_OPTIONAL_ROLES):
            node.matches = [match for match in node.matches if match.specificity[0] > 1]
        elif target := re.fullmatch(r"(.+)[ .](?:quality|qc?)", name_matching.normalize_name(key)):
            node.quality_target = None if node.matches else target[1]
        return node

    def find_matches(self, path: Sequence[_Token], payload_length: int) -> list[Match]:
        """Return the matches of `path`, the most specific first."""
        matches = []
        for end in range(len(path), 0, -1):
            for pattern in self._patterns.get(path[end - 1].normalized, ()):
                matches.append(_match_pattern(pattern, path[:end], len(path) - payload_length))
            if not path[end - 1].is_optional:
                break
        return sorted(matches, key=lambda match: match.specificity, reverse=True)

    def find_element_indices(self, path: Sequence[_Token]) -> list[int]:
        indices = set(self._indices.get("", ()))
        for token in reversed(path):
            indices |= self._indices.get(token.normalized, set())
            if not token.is_optional:
                break
        return sorted(indices)

    def record_path(self, node: PathNode) -> None:
        """Remember the path of a value that matched no field, for `suggest_paths`."""
        if not node.is_recorded and len(self._recent_paths) < _MAX_RECORDED_PATHS:
            node.is_recorded = True
            self._recent_paths[(node.format_path() or node.key)[:200]] = None

    def suggest_paths(self, field: int) -> list[str]:
        """Return the unmatched paths that are most like the pattern of `field`."""
        pattern = self.tags.get(field, self.fields[field])
        return difflib.get_close_matches(pattern, list(self._recent_paths), n=3, cutoff=0.3)


def _match_pattern(pattern: _Pattern, path: Sequence[_Token], topic_length: int) -> Match:
    """Match `pattern` to the end of `path`, whose first `topic_length` tokens are the topic."""
    remaining, end, is_exact = list(pattern.tokens), len(path), True
    while remaining and end:
        token = path[end - 1]
        if token.normalized == remaining[-1].normalized:
            is_exact &= remaining.pop().text == token.text
        elif not token.is_optional:
            break
        end -= 1
    is_whole_path = all(token.is_optional for token in path[max(topic_length, 0) : end])
    return Match(
        pattern.field,
        frozenset(token.normalized for token in remaining),
        (len(pattern.tokens), pattern.is_mapped, is_exact),
        is_whole_path + (is_whole_path and is_exact),
    )


def _tokenize_name(text: str) -> tuple[_Token, ...]:
    parts = [part.strip('"') for part in _SEPARATOR_PATTERN.split(text) if part] or [text]
    return tuple(_Token(part, name_matching.normalize_name(part)) for part in parts)


def _compact_key(key: str) -> str:
    return re.sub(r"[\W_]", "", key.casefold())

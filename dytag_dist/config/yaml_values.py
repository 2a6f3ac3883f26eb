"""YAML to plain values, within limits, and without YAML 1.1's guesses (`no`, `007`, `12:30`, dates)."""

import re
from collections.abc import Callable
from typing import Any

import yaml

from dytag_dist.errors import ConfigError

MAX_BYTES = 256 << 10
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases expanded; a hundred characters count as one more value

_UNTAGGED = "untagged"
_STANDARD = "tag:yaml.org,2002:"
_NULLS = ("", "~", "null", "Null", "NULL")

KeyPath = tuple[str, ...]


def scalar(text: str) -> Any:
    """As YAML 1.2 reads it. The rest stays text, which a setting's own type may still convert."""
    if text in _NULLS:
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[-+]?\d{1,100}", text):
        return text if re.match(r"[-+]?0\d", text) else int(text)
    return float(text) if re.fullmatch(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", text) else text


def parse_yaml(
    content: str | bytes, origin: str, is_text: Callable[[KeyPath], bool], at: KeyPath = ()
) -> Any:
    """The value, which stands under the keys `at`. Scalars stay as typed where `is_text` holds."""
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{origin} is over the limit of {MAX_BYTES >> 10} KiB for a config")
    try:
        documents = [node for node in yaml.compose_all(content, _Loader) if node.value != ""]
    except RecursionError:
        raise ConfigError(f"{origin} is nested past the limit of {MAX_DEPTH} levels") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{origin}{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{origin} is not UTF-8 text; save it as that") from None
    builder = _Builder(origin, is_text)
    if len(documents) > 1:
        raise builder.error(documents[1], "a second document; a config holds one")
    return builder.build(documents[0], at, depth=0) if documents else None


class _Loader(yaml.BaseLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        is_bare = kind is yaml.ScalarNode and implicit[0]
        return _UNTAGGED if is_bare else super().resolve(kind, value, implicit)


class _Builder:
    def __init__(self, origin: str, is_text: Callable[[KeyPath], bool]) -> None:
        self._origin, self._is_text, self._values = origin, is_text, 0

    def error(self, node: yaml.Node, problem: str) -> ConfigError:
        return ConfigError(f"{self._origin}, line {node.start_mark.line + 1}: {problem}")

    def build(self, node: yaml.Node, path: KeyPath, depth: int) -> Any:
        self._count(node)
        if depth > MAX_DEPTH:
            raise self.error(node, f"nested past the limit of {MAX_DEPTH} levels")
        kind = node.tag.removeprefix(_STANDARD)
        if kind not in (_UNTAGGED, "str", "int", "float", "bool", "null", "seq", "map"):
            raise self.error(
                node, f"the tag {kind!r} is not supported; put quotes around text that starts with !"
            )
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, path, depth + 1) for item in node.value]
        stays_text = kind == "str" or (node.value not in _NULLS and self._is_text(path))
        return node.value if stays_text else scalar(node.value)

    def _mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self.error(key, "a key must be a name; put quotes around text that starts with { or [")
            self._count(key)
            if key.value in own:
                raise self.error(key, f"{'.'.join((*path, key.value))} is given twice; keep one")
            if key.value != "<<":
                own[key.value] = self.build(value, (*path, *key.value.split(".")), depth)
                continue
            for parent in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if not isinstance(parent, yaml.MappingNode):
                    raise self.error(key, "<< takes `key: value` lines")
                inherited = self.build(parent, path, depth) | inherited
        return inherited | own

    def _count(self, node: yaml.Node) -> None:
        self._values += 1 + len(node.value) // 100
        if self._values > MAX_VALUES:
            raise self.error(
                node, f"with its aliases expanded, it is over the limit of {MAX_VALUES:,} values"
            )

"""PyYAML's safe loader, within limits, and without YAML 1.1's guesses (`no`, `007`, `12:30`, dates)."""

import re
from collections.abc import Callable
from typing import Any

import yaml

from dytag_dist.errors import ConfigError

MAX_BYTES = 256 << 10
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases expanded; a hundred characters count as one more value

_TAG = "tag:yaml.org,2002:"
# The rest stays text, which a setting's own type may still convert.
SCALARS = {
    _TAG + "null": re.compile(r"(|~|null|Null|NULL)\Z"),
    _TAG + "bool": re.compile(r"(true|false)\Z", re.IGNORECASE),
    _TAG + "int": re.compile(r"[-+]?(0|[1-9][0-9]{0,99})\Z"),
    _TAG + "float": re.compile(r"[-+]?(?=.*[.eE])([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?\Z"),
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {None: list(SCALARS.items())}  # noqa: RUF012


def parse_yaml(content: str | bytes, origin: str, is_text: Callable[[str], bool], at: str = "") -> Any:
    """The value, which stands under the dotted key `at`. Scalars stay as typed where `is_text` holds."""
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{origin} is over the limit of {MAX_BYTES >> 10} KiB for a config")
    values = 0

    def refusal(node: yaml.Node, problem: str) -> ConfigError:
        return ConfigError(f"{origin}, line {node.start_mark.line + 1}: {problem}")

    def check(node: yaml.Node, at: str, depth: int) -> None:
        nonlocal values
        values += 1 + len(node.value) // 100
        if values > MAX_VALUES:
            raise refusal(node, f"with its aliases expanded, it is over the limit of {MAX_VALUES:,} values")
        if depth > MAX_DEPTH:
            raise refusal(node, f"nested past the limit of {MAX_DEPTH} levels")
        if (kind := node.tag.removeprefix(_TAG)) not in ("str", "seq", "map") and node.tag not in SCALARS:
            raise refusal(
                node, f"the tag {kind!r} is not supported; put quotes around text that starts with !"
            )
        if isinstance(node, yaml.MappingNode):
            names = set()
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise refusal(key, "a key must be a name; put quotes around text that starts with { or [")
                name = f"{at}.{key.value}".removeprefix(".")
                if name in names:
                    raise refusal(key, f"{name} is given twice; keep one")
                names.add(name)
                values += len(name) // 100
                key.tag = _TAG + ("merge" if key.value == "<<" else "str")
                check(value, at if key.value == "<<" else name, depth + 1)
        elif isinstance(node, yaml.SequenceNode):
            for item in node.value:
                check(item, at, depth + 1)
        elif (
            node.tag in SCALARS
            and kind != "null"
            and (is_text(at) or not SCALARS[node.tag].match(node.value))
        ):
            node.tag = _TAG + "str"

    try:
        documents = [node for node in yaml.compose_all(content, _Loader) if node.value != ""]
        if len(documents) > 1:
            raise refusal(documents[1], "a second document; a config holds one")
        for document in documents:
            check(document, at, 0)
            return _Loader("").construct_document(document)
    except RecursionError:
        raise ConfigError(f"{origin} is nested past the limit of {MAX_DEPTH} levels") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{origin}{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{origin} is not UTF-8 text; save it as that") from None
    return None

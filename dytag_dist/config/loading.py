"""Configs from YAML files and `key=value` words, and back."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from dytag_dist.config.base import Section, dotted
from dytag_dist.config.schema import Config
from dytag_dist.config.yaml_reader import MAX_BYTES, MAX_DEPTH, SCALARS, parse_yaml
from dytag_dist.errors import ConfigError
from dytag_dist.storage import Location

_TYPES = Config.dotted_types()
_SECTIONS = [key for key, kind in _TYPES.items() if isinstance(kind, type) and issubclass(kind, Section)]
_MAY_BE_EMPTY = ("data.prefix",)  # for other keys, an empty value restores the default


def load_config(path: str | None = None, overrides: Sequence[str] = ()) -> Config:
    return Config.parse(_merged(_read(path) if path else {}, parse_overrides(overrides)))


def parse_overrides(words: Sequence[str]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals or not key or key.count(".") > MAX_DEPTH:
            raise ConfigError(f"expected KEY=VALUE, got {word[:100]!r}")
        changes.pop(key, None)  # the last word wins, also over one between that set the whole section
        changes[key] = _override(key, value)
    return changes


def with_changes(config: Config, changes: Mapping[str, Any]) -> Config:
    """A checked copy of `config`; `changes` has dotted keys."""
    return Config.parse(_merged(config.model_dump(exclude_unset=True), changes))


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def _read(path: str) -> dict[str, Any]:
    if Location(path).is_local and Location(path).names():
        raise ConfigError(f"{path} is a folder, not a YAML config; name a dataset as data.path={path}")
    with Location(path).open() as file:
        values = parse_yaml(file.read(MAX_BYTES + 1), path, _is_text)
    if not isinstance(values, dict | None):
        raise ConfigError(f"{path} must hold `key: value` lines")
    seen = set()
    for key, _ in dotted(values or {}):
        if key in seen:
            raise ConfigError(f"{path}: {key} is given twice; keep one")
        if key.count(".") > MAX_DEPTH:
            raise ConfigError(f"{path} is nested past the limit of {MAX_DEPTH} levels")
        seen.add(key)
    # A section whose lines are all commented out reads as null.
    given = {key: v for key, v in (values or {}).items() if v is not None or key not in _SECTIONS}
    return _merged({}, given)


def _override(key: str, value: str) -> Any:
    """The shell has already done the quoting, so a path is taken as typed, whatever it holds."""
    if _TYPES.get(key) == str | None and (value == "null" or (not value and key not in _MAY_BE_EMPTY)):
        return None
    if _TYPES.get(key) in (str, str | None):
        return value[1:-1] if re.fullmatch(r"(['\"])[^'\"]*\1", value) else value
    is_yaml = value.startswith(tuple("[{'\"")) or any(pattern.match(value) for pattern in SCALARS.values())
    return parse_yaml(value, key, _is_text, key) if is_yaml else value


def _is_text(key: str) -> bool:
    return _TYPES.get(key) in (str, str | None, list[str], list[str] | None)


def _merged(values: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(values)
    for name, value in changes.items():
        key, _, rest = str(name).partition(".")
        change = {rest: value} if rest else value
        if isinstance(change, Mapping):
            current = merged.get(key)
            change = _merged(current if isinstance(current, dict) else {}, change)
        merged[key] = change
    return merged

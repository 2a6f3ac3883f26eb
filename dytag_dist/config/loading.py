"""Configs from YAML files and `key=value` words, and back."""

from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from dytag_dist.config.schema import Config
from dytag_dist.errors import ConfigError
from dytag_dist.storage import Location


def load_config(path: str | None = None, overrides: Sequence[str] = ()) -> Config:
    values = _parse_yaml(Location(path).read_bytes(), path) if path else None
    if not isinstance(values, dict | None):
        raise ConfigError(f"{path} must hold `key: value` lines")
    return Config.parse(_merged(_merged({}, values or {}), parse_overrides(overrides)))


def parse_overrides(words: Sequence[str]) -> dict[str, Any]:
    changes = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals:
            raise ConfigError(f"expected KEY=VALUE, got {word!r}")
        changes[key] = _parse_yaml(value, word)
    return changes


def with_changes(config: Config, changes: Mapping[str, Any]) -> Config:
    """A checked copy of `config`; `changes` has dotted keys."""
    return Config.parse(_merged(config.model_dump(exclude_unset=True), changes))


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def _parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ConfigError(f"{origin} is not valid YAML: {error}") from None


def _merged(values: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(values)
    for dotted, value in changes.items():
        key, _, rest = str(dotted).partition(".")
        change = {rest: value} if rest else value
        if isinstance(change, Mapping):
            current = merged.get(key)
            change = _merged(current if isinstance(current, dict) else {}, change)
        merged[key] = change
    return merged

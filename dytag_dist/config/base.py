"""What every group of settings shares."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from dytag_dist.errors import ConfigError


class Section(BaseModel):
    """A frozen group of settings that refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = [_describe(problem, prefix, cls.dotted_keys(prefix)) for problem in error.errors()]
            raise ConfigError("\n".join(problems)) from None

    @classmethod
    def dotted_keys(cls, prefix: str = "") -> list[str]:
        return list(cls.dotted_types(prefix))

    @classmethod
    def dotted_types(cls, prefix: str = "") -> dict[str, Any]:
        types = {}
        for name, field in cls.model_fields.items():
            types[prefix + name] = field.annotation
            for kind in (field.annotation, *get_args(field.annotation)):
                if isinstance(kind, type) and issubclass(kind, Section):
                    types |= kind.dotted_types(f"{prefix}{name}.")
        return types


def dotted(values: Mapping[str, Any], separator: str = ".", prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested mappings, by their joined keys."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from dotted(value, separator, f"{prefix}{key}{separator}")
        else:
            yield prefix + key, value


def matches(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def _describe(problem: Mapping[str, Any], prefix: str, known: list[str]) -> str:
    key = prefix + ".".join(str(part) for part in problem["loc"])
    if problem["type"] != "extra_forbidden":
        message = problem["msg"].removeprefix("Value error, ")
        return f"{key.rstrip('.')}: {message}" if key else message
    if isinstance(problem["input"], Mapping) and problem["input"]:
        key += f".{next(iter(problem['input']))}"
    return f"unknown key {key}; {_advice(key, known)}"


def _advice(key: str, known: list[str]) -> str:
    section, _, name = key.rpartition(".")
    names = {each: each.rpartition(".")[2] for each in known}
    # A right name in the wrong section is a likelier slip than a misspelling.
    same = [each for each in known if names[each] == name]
    if near := same or [each for each in known if _is_misspelling(name, names[each])]:
        return f"did you mean {difflib.get_close_matches(key, near, n=1, cutoff=0)[0]}?"
    while not (choices := [names[each] for each in known if each.rpartition(".")[0] == section]) and section:
        section = section.rpartition(".")[0]
    return f"{section or 'the top level'} has {', '.join(choices)}"


def _is_misspelling(typed: str, name: str) -> bool:
    """Whole keys would not do: a shared section makes any two look alike."""
    return sorted(typed) == sorted(name) or difflib.SequenceMatcher(None, typed, name).ratio() >= 0.75

"""Records as JSON, and back by their type annotations."""

import json
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

Record = TypeVar("Record")

_annotations: Callable[[type], dict[str, Any]] = cache(get_type_hints)


def to_json(value: Any) -> str:
    """Dataclasses become objects, and NumPy's numbers plain ones."""

    def plain(part: Any) -> Any:
        return {each.name: getattr(part, each.name) for each in fields(part)} if is_dataclass(part) else part.item()

    return json.dumps(value, default=plain)


def from_json(kind: type[Record], values: Any) -> Record:
    """Rebuild a dataclass from parsed JSON. Fields that are missing take their defaults."""
    return kind(**{name: _rebuilt(_annotations(kind)[name], value) for name, value in values.items()})


def _rebuilt(kind: Any, value: Any) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if value is None:
        return None
    if origin in (Union, UnionType):
        return _rebuilt(next(part for part in parts if part is not NoneType), value)
    if origin is dict:
        return {int(key) if parts[0] is int else key: _rebuilt(parts[1], each) for key, each in value.items()}
    if origin is list:
        return [_rebuilt(parts[0], each) for each in value]
    if origin is tuple:
        return tuple(value)
    if isinstance(kind, type) and is_dataclass(kind):
        return from_json(kind, value)
    return kind(*value) if hasattr(kind, "_fields") else value

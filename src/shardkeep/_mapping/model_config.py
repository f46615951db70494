"""The JSON that comes with other formats' models. This module imports no torch."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

from shardkeep._errors import StateError
from shardkeep._storage.posix import reporting

CONFIG = "config.json"
_LARGEST_CONFIG = 16 << 20


def parse_json(data: bytes) -> Any:
    """Parse JSON. Raise `ValueError` for a key with two values, since other readers may take either."""
    return json.loads(data, object_pairs_hook=_without_conflicts)


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found and found[name] != value:
            raise ValueError(f"it gives {name[:200]!r} twice, with two values")
        found[name] = value
    return found


def read_config(path: str) -> dict[str, Any]:
    with reporting("read", path), open(path, "rb") as file:
        data = file.read(_LARGEST_CONFIG)
    try:
        config = parse_json(data)
    except (ValueError, RecursionError) as error:
        raise StateError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(config, dict):
        raise StateError(f"{path} must hold one JSON object.")
    return config


def encode_config(config: Mapping[str, Any]) -> bytes:
    return (json.dumps(config, indent=2, sort_keys=True) + "\n").encode()


def is_plain_json(path: str) -> bool:
    """Return whether transformers can open a JSON file. It takes UTF-8 with no byte order mark, and nothing else."""
    try:
        with reporting("read", path), open(path, encoding="utf-8") as file:
            json.load(file)
    except ValueError:
        return False
    return True


def stated_vocabulary(config: Mapping[str, Any]) -> Any:
    """Return a config's `vocab_size`, which a multimodal model keeps with its language model's settings."""
    inner = config.get("text_config")
    return (inner if isinstance(inner, dict) else {}).get("vocab_size") or config.get("vocab_size")


class Config:
    """Typed access to a model's settings. Of several names, later ones are those of other versions or families."""

    def __init__(self, values: Mapping[str, Any], where: str) -> None:
        self.values, self.where = values, where

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def count(self, *names: str, default: int | None = None, least: int = 1) -> int:
        name, value = self._get(names, default)
        if type(value) not in (int, float) or not least <= value < 2**31 or value % 1:
            raise self.wrong(name, f"a whole number from {least}")
        return int(value)

    def number(self, *names: str, default: float | None = None) -> float:
        name, value = self._get(names, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.wrong(name, "a number above 0")
        return float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        value = self._get((name,), default)[1]
        if type(value) is not bool:
            raise self.wrong(name, "true or false")
        return value

    def unusual(self, neutral: Mapping[str, tuple[Any, ...]]) -> list[str]:
        """The settings that have none of their neutral values, as `name=value`."""
        found = ((name, self.values[name]) for name in neutral if self.has(name))
        return [f"{name}={value!r:.80}" for name, value in found if value not in neutral[name]]

    def wrong(self, name: str, expected: str) -> StateError:
        return StateError(f"{name} in {self.where} must be {expected}, not {self.values.get(name)!r:.80}.")

    def _get(self, names: tuple[str, ...], default: Any) -> tuple[str, Any]:
        name = next(filter(self.has, names), None)
        if name is None and default is None:
            raise StateError(f"{names[0]} is missing from {self.where}.")
        return (names[0], default) if name is None else (name, self.values[name])

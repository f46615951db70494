"""Checks of the library that an adapter extends, so that a release that it does not fit fails at the start."""

from __future__ import annotations

import importlib.util
import inspect
from collections.abc import Mapping

from shardkeep import CheckpointError


def require(package: str, extra: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(
            f"This needs the `{package}` package: pip install 'shardkeep[{extra}]'.", name=package
        )


def check_methods(host: type, methods: Mapping[str, str], release: str, tested: str) -> None:
    """Raise unless `host` has each of `methods`, with the parameters that are listed for it."""
    for name, parameters in methods.items():
        method = getattr(host, name, None)
        if method is None or list(inspect.signature(method).parameters)[1:] != parameters.split():
            raise CheckpointError(
                f"In {release}, {host.__name__}.{name} is gone or takes other arguments, and shardkeep relies on it. "
                f"Install {tested}, or a newer shardkeep."
            )

"""Keys: the path to an entry, spelled as one string, such as `model/layers.0.weight`.

Each dict key or list position is one component. Different paths never get the same spelling.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from fnmatch import translate
from urllib.parse import unquote

from shardkeep._errors import CheckpointError, StateError, some

ROOT = ""
MAX_DEPTH = 64

_INTEGER = re.compile(r"-?[0-9]+\Z")
_SPECIAL = re.compile("[/%\ud800-\udfff]")
_NEEDS_CARE = re.compile("[/%\ud800-\udfff]|\\A(?:['#]|-?[0-9]+\\Z|\\Z)")


def _escape(text: str) -> str:
    return _SPECIAL.sub(lambda m: "".join(f"%{byte:02X}" for byte in m[0].encode(errors="surrogatepass")), text)


def component(name: str | int) -> str:
    """Spell a str or an int. Strings that could be taken for something else are quoted."""
    if isinstance(name, int):
        return str(name)
    if not _NEEDS_CARE.search(name):
        return name
    return f"'{_escape(name)}'" if not name or name[0] in "'#" or _INTEGER.match(name) else _escape(name)


def encoded_component(encoded: str) -> str:
    """Spell any other dict key, given as an encoded value."""
    return "#" + _escape(encoded)


def parse_component(text: str, decode: Callable[[bytes], object]) -> object:
    """The dict key that `text` spells."""
    if _INTEGER.match(text):
        return int(text)
    if text[0] == "#":
        return decode(unquote(text[1:]).encode())
    return unquote(text[1:-1] if text[0] == "'" else text, errors="surrogatepass")


def join(key: str, child: str) -> str:
    return f"{key}/{child}" if key else child


def parent(key: str) -> str:
    return key.rpartition("/")[0]


def last(key: str) -> str:
    return key.rpartition("/")[2]


def lineage(key: str) -> Iterable[str]:
    """`key`, then each of its ancestors short of the root."""
    while key:
        yield key
        key = parent(key)


def dotted(key: str) -> str:
    return key.replace("/", ".")


def show(key: str) -> str:
    return repr(key) if key else "the state"


def as_globs(patterns: str | Iterable[str], option: str) -> list[str]:
    """Return the value of an option that takes one glob or several, as a list."""
    globs = [patterns] if isinstance(patterns, str) else list(patterns) if isinstance(patterns, Iterable) else None
    if globs is None or not all(isinstance(glob, str) for glob in globs):
        raise CheckpointError(f"{option} takes glob patterns, such as ['model/lm_head.*'], not {patterns!r}.")
    return globs


def matcher(patterns: str | Iterable[str], option: str) -> Callable[[str], bool]:
    """Return a test for keys that match a glob, or lie under a key that does. A glob may use `.` for `/`."""
    globs = as_globs(patterns, option)
    if not globs:
        return lambda key: False
    match = re.compile("|".join(map(translate, globs))).match
    return lambda key: any(k in globs or match(k) or match(dotted(k)) for k in lineage(key))


def matching(present: Collection[str], patterns: str | Iterable[str], option: str, of: str = "saved key") -> set[str]:
    """Return the keys that match. A glob that matches none is taken for a typing error, and refused."""
    chosen: set[str] = set()
    for glob in as_globs(patterns, option):
        if not (matches := list(filter(matcher(glob, option), present))):
            raise no_match([glob], present, of)
        chosen.update(matches)
    return chosen


def no_match(globs: Iterable[str], present: Iterable[str], of: str = "saved key") -> StateError:
    top = some(dict.fromkeys(repr(key.partition("/")[0]) for key in present if key))
    hint = f"The top-level keys are {top}." if top else "The checkpoint is empty."
    return StateError(f"No {of} matches {some(map(repr, globs))}. {hint}")


def of_model(names: Container[object], modules: Sequence[str]) -> str | None:
    """Return the top-level name of a state's model: "model", or else that of its only module."""
    return "model" if "model" in names else modules[0] if len(modules) == 1 else None

"""Read a pickle as data. Nothing is imported or called: each class, function and call becomes an `Obj`.

Python's own unpickler will not do, even with `find_class` overridden. A few bytes make it allocate gigabytes for its
memo, overflow the stack while hashing, or set attributes on whatever `find_class` returned.
"""

from __future__ import annotations

import pickle as op
import struct
from typing import Any, NamedTuple

_LARGEST_KEY = 256  # elements in a dict key or set member, which is hashed

_CONSTANTS = {op.NONE[0]: None, op.NEWTRUE[0]: True, op.NEWFALSE[0]: False, op.EMPTY_TUPLE[0]: ()}
_NUMBERS = {op.BININT2[0]: struct.Struct("<H"), op.BININT[0]: struct.Struct("<i"), op.BINFLOAT[0]: struct.Struct(">d")}
_OPERANDS = {op.LONG_BINGET[0]: 4, op.BINGET[0]: 1, op.BININT1[0]: 1} | {
    code: each.size for code, each in _NUMBERS.items()
}
_EMPTY: dict[int, Any] = {op.EMPTY_DICT[0]: dict, op.EMPTY_LIST[0]: list, op.EMPTY_SET[0]: set}
_TUPLES = {op.TUPLE1[0]: 1, op.TUPLE2[0]: 2, op.TUPLE3[0]: 3}


def _text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def _old_text(data: bytes) -> str:
    """Python 2's `str`, which may be text or bytes."""
    return data.decode(errors="surrogateescape")


def _integer(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


# The width of the length, and what makes the value.
_SIZED: dict[int, tuple[int, Any]] = {
    op.SHORT_BINUNICODE[0]: (1, _text),
    op.BINUNICODE[0]: (4, _text),
    op.BINUNICODE8[0]: (8, _text),
    op.SHORT_BINSTRING[0]: (1, _old_text),
    op.BINSTRING[0]: (4, _old_text),
    op.SHORT_BINBYTES[0]: (1, bytes),
    op.BINBYTES[0]: (4, bytes),
    op.BINBYTES8[0]: (8, bytes),
    op.BYTEARRAY8[0]: (8, bytearray),
    op.LONG1[0]: (1, _integer),
    op.LONG4[0]: (4, _integer),
}

#: The name of the `Obj` for a persistent id, which is its one argument.
PERSISTENT = "pickle:persistent_id"


class Obj:
    """A pickled global if `args` is None, or else a call of that global, never made. `name` is "module:name"."""

    __slots__ = ("args", "is_new", "items", "name", "pairs", "state")

    def __init__(self, name: str, args: tuple[Any, ...] | None = None, is_new: bool = False) -> None:
        self.name, self.args, self.is_new = name, args, is_new
        self.state: Any = None
        self.items: list[Any] | None = None
        self.pairs: dict[Any, Any] | None = None


class Parsed(NamedTuple):
    """A pickle's object, its size in bytes, and the persistent ids in it that are those of torch's storages."""

    root: Any
    size: int
    storages: list[Any]


class CutShort(ValueError):
    """The bytes end before the pickle does."""


def parse(data: bytes) -> Any:
    """Parse a pickle, in time and memory proportional to its size. Raises `ValueError` if it is malformed."""
    return parse_start(data).root


def parse_start(data: bytes) -> Parsed:
    """Parse the pickle with which some bytes begin."""
    try:
        return _run(data)
    except (IndexError, KeyError, TypeError, AttributeError, struct.error) as error:
        raise ValueError("its pickle is malformed or cut short") from error


def _run(data: bytes) -> Parsed:
    storages: list[Any] = []
    stack: list[Any] = []
    marks: list[list[Any]] = []
    memo: dict[int, Any] = {}
    at = 0
    size = len(data)
    while at < size:
        code = data[at]
        at += 1
        if code == 0x2E:  # STOP
            return Parsed(stack.pop(), at, storages)
        if at + _OPERANDS.get(code, 0) >= size:
            break
        if code == 0x94:  # MEMOIZE
            memo[len(memo)] = stack[-1]
        elif code == 0x68:  # BINGET
            stack.append(memo[data[at]])
            at += 1
        elif code == 0x4B:  # BININT1
            stack.append(data[at])
            at += 1
        elif code == 0x6A:  # LONG_BINGET
            stack.append(memo[int.from_bytes(data[at : at + 4], "little")])
            at += 4
        elif code == 0x28:  # MARK
            marks.append(stack)
            stack = []
        elif code in _TUPLES:
            count = _TUPLES[code]
            stack[-count:] = [(stack[-count], *stack[len(stack) - count + 1 :])]
        elif code in _CONSTANTS:
            stack.append(_CONSTANTS[code])
        elif code in _NUMBERS:
            stack.append(_NUMBERS[code].unpack_from(data, at)[0])
            at += _NUMBERS[code].size
        elif code in _EMPTY:
            stack.append(_EMPTY[code]())
        elif code == 0x52 or code == 0x81:  # REDUCE, NEWOBJ
            args = stack.pop()
            stack[-1] = _call(stack[-1], args, code == 0x81)
        elif code == 0x62:  # BUILD
            state = stack.pop()
            stack[-1].state = state
        elif code in _SIZED:
            width, make = _SIZED[code]
            start = at + width
            at = start + int.from_bytes(data[at:start], "little")
            if at < size:
                stack.append(make(data[start:at]))
        elif code in b"ute\x90\x911":  # those that take everything since the mark
            items, stack = stack, marks.pop()
            _marked(code, stack, items)
        elif code in b"qr":  # BINPUT, LONG_BINPUT
            width = 1 if code == 0x71 else 4
            memo[int.from_bytes(data[at : at + width], "little")] = stack[-1]
            at += width
        elif code == op.BINPERSID[0]:
            storages += [stack[-1]] * (type(stack[-1]) is tuple and stack[-1][:1] == ("storage",))
            stack[-1] = Obj(PERSISTENT, (stack[-1],))
        else:
            at = _rare(code, stack, data, at)
    raise CutShort("its pickle is malformed or cut short")


def _call(function: Any, args: Any, is_new: bool) -> Obj:
    if type(args) is not tuple:
        raise TypeError
    return Obj(function.name, args, is_new) if function.args is None else Obj("builtins:call", (function, args))


def _marked(code: int, stack: list[Any], items: list[Any]) -> None:
    if code == op.SETITEMS[0]:
        target = stack[-1]
        if type(target) is Obj:
            target.pairs = target.pairs or {}
            target = target.pairs
        if type(target) is not dict:
            raise TypeError
        target.update(zip(_hashable(items[::2]), items[1::2], strict=True))
    elif code == op.TUPLE[0]:
        stack.append(tuple(items))
    elif code == op.APPENDS[0]:
        target = stack[-1]
        if type(target) is Obj:
            target.items = target.items or []
            target = target.items
        list.extend(target, items)
    elif code == op.ADDITEMS[0]:
        set.update(stack[-1], _hashable(items))
    elif code == op.FROZENSET[0]:
        stack.append(frozenset(_hashable(items)))


def _hashable(names: list[Any]) -> list[Any]:
    for name in names:
        if type(name) is not str and type(name) is not Obj:
            parts = [name]
            for part in parts:
                if type(part) in (tuple, frozenset):
                    parts += part
                if len(parts) > _LARGEST_KEY or (type(part) is int and part.bit_length() > 4096):
                    raise ValueError("its pickle has a dict key or set member that is too large")
    return names


def _rare(code: int, stack: list[Any], data: bytes, at: int) -> int:
    if code == op.GLOBAL[0]:
        middle = data.find(b"\n", at)
        end = data.find(b"\n", middle + 1)
        if min(middle, end) < 0:
            return len(data)
        stack.append(_global(_text(data[at:middle]), _text(data[middle + 1 : end])))
        return end + 1
    if code in (op.PROTO[0], op.FRAME[0]):
        return at + (1 if code == op.PROTO[0] else 8)
    if code == op.STACK_GLOBAL[0]:
        name = stack.pop()
        stack[-1] = _global(stack[-1], name)
    elif code == op.SETITEM[0]:
        value = stack.pop()
        _marked(op.SETITEMS[0], stack, [stack.pop(), value])
    elif code == op.APPEND[0]:
        _marked(op.APPENDS[0], stack, [stack.pop()])
    elif code == op.NEWOBJ_EX[0]:
        named, args = stack.pop(), stack.pop()
        stack[-1] = _call(stack[-1], (args, named), True)
    elif code == op.POP[0]:
        stack.pop()
    elif code == op.DUP[0]:
        stack.append(stack[-1])
    else:
        raise ValueError(f"its pickle has the opcode {code:#04x}, which protocols 2 to 5 do not write for data")
    return at


def _global(module: Any, name: Any) -> Obj:
    if type(module) is not str or type(name) is not str or len(module) + len(name) > 1024:
        raise TypeError
    return Obj(f"{'builtins' if module == '__builtin__' else module}:{name}")

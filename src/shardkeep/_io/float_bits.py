"""Find NaN and Inf in bytes. Elements are judged by their bits, so every dtype is covered, and torch is not needed."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from shardkeep._core.dtypes import ITEMSIZE

_STEP = 1 << 18  # bytes judged at a time, so that NumPy's temporaries stay in the cache
_SAMPLE = 256
#: After a dtype's name, tells `passes` to refuse only NaN.
INF_PASSES = "+inf"


class _Bits(NamedTuple):
    """Under `mask`, a number is Inf if it equals `inf`, and NaN if it lies from `first_nan` to `last_nan`."""

    mask: int
    inf: int | None
    first_nan: int
    last_nan: int
    parts: int = 1


def _ieee(width: int, mantissa: int, parts: int = 1) -> _Bits:
    mask = (1 << (width - 1)) - 1
    inf = mask >> mantissa << mantissa
    return _Bits(mask, inf, inf + 1, mask, parts)


# float4_e2m1fn_x2 has neither NaN nor Inf.
BITS = {
    "float8_e4m3fn": _Bits(0x7F, None, 0x7F, 0x7F),
    "float8_e4m3fnuz": _Bits(0xFF, None, 0x80, 0x80),
    "float8_e5m2fnuz": _Bits(0xFF, None, 0x80, 0x80),
    "float8_e8m0fnu": _Bits(0xFF, None, 0xFF, 0xFF),
    "float8_e5m2": _ieee(8, 2),
    "float16": _ieee(16, 10),
    "bfloat16": _ieee(16, 7),
    "float32": _ieee(32, 23),
    "float64": _ieee(64, 52),
    "complex32": _ieee(16, 10, parts=2),
    "complex64": _ieee(32, 23, parts=2),
    "complex128": _ieee(64, 52, parts=2),
}


def count_bits(dtype: str, data: bytes | memoryview) -> tuple[int, int]:
    """Count NaNs and Infs. A complex number is NaN if either part is, and otherwise Inf if either part is."""
    bits = BITS.get(dtype)
    if bits is None:
        return 0, 0
    nans = infs = 0
    for at in range(0, len(data), _STEP):
        if not is_finite(dtype, piece := data[at : at + _STEP]):
            numbers = np.frombuffer(piece, _integers(dtype)[0]) & bits.mask
            is_nan = ((numbers >= bits.first_nan) & (numbers <= bits.last_nan)).reshape(-1, bits.parts).any(axis=1)
            nans += int(np.count_nonzero(is_nan))
            if bits.inf is not None:
                infs += int(np.count_nonzero((numbers == bits.inf).reshape(-1, bits.parts).any(axis=1) & ~is_nan))
    return nans, infs


def passes(check: str, data: bytes | memoryview) -> bool:
    """Whether the elements pass a check, which is the name of their dtype with or without `INF_PASSES`."""
    dtype = check.removesuffix(INF_PASSES)
    return is_finite(dtype, data) if dtype == check else not count_bits(dtype, data)[0]


def is_finite(dtype: str, data: bytes | memoryview) -> bool:
    """Whether one or more elements, of a dtype in `BITS`, are all finite."""
    bits, (unsigned, signed) = BITS[dtype], _integers(dtype)
    numbers = np.frombuffer(data, unsigned)
    if bits.mask >> (8 * unsigned.itemsize - 1):  # the sign is part of the one pattern for NaN
        return not (numbers == bits.first_nan).any()
    least = bits.inf or bits.first_nan
    # NaN and Inf have every bit of `least`. Numbers below 2, as nearly all weights are, lack its highest bit, so one
    # pass clears them. A sample tells whether that is worth trying.
    if all(_union(part) & least != least for part in (numbers[:_SAMPLE], numbers)):
        return True
    # The largest unsigned integer is the most negative number, if there is any, and the largest signed one the most
    # positive. These passes write nothing, so they are faster than masking the sign. `argmax` is faster than `max`.
    largest = numbers.item(numbers.argmax())
    if largest <= bits.mask:
        return bool(largest < least)
    numbers = numbers.view(signed)
    return bool(largest & bits.mask < least and numbers.item(numbers.argmax()) < least)


def _union(numbers: np.ndarray[Any, Any]) -> int:
    return int(np.bitwise_or.reduce(numbers))


@cache
def _integers(dtype: str) -> tuple[np.dtype[Any], np.dtype[Any]]:
    """Return the unsigned and the signed type that are as wide as a real number of `dtype`."""
    width = ITEMSIZE[dtype] // BITS[dtype].parts
    return np.dtype(f"<u{width}"), np.dtype(f"<i{width}")

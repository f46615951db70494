"""Element types, by their torch names."""

from __future__ import annotations

# Name: (bytes an element, safetensors' name). Types without the latter are stored as bytes.
_DTYPES: dict[str, tuple[int, str | None]] = {
    "bool": (1, "BOOL"),
    "uint8": (1, "U8"),
    "uint16": (2, "U16"),
    "uint32": (4, "U32"),
    "uint64": (8, "U64"),
    "int8": (1, "I8"),
    "int16": (2, "I16"),
    "int32": (4, "I32"),
    "int64": (8, "I64"),
    "float16": (2, "F16"),
    "bfloat16": (2, "BF16"),
    "float32": (4, "F32"),
    "float64": (8, "F64"),
    "float8_e4m3fn": (1, "F8_E4M3"),
    "float8_e5m2": (1, "F8_E5M2"),
    "complex32": (4, None),
    "complex64": (8, "C64"),
    "complex128": (16, None),
    "bits16": (2, None),
    **dict.fromkeys(["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"], (1, None)),
    **dict.fromkeys(["bits8", "bits1x8", "bits2x4", "bits4x2"], (1, None)),
    **dict.fromkeys([f"{kind}{bits}" for kind in ("int", "uint") for bits in range(1, 8)], (1, None)),
}

ITEMSIZE = {name: size for name, (size, _) in _DTYPES.items()}
SAFETENSORS_NAME = {name: code for name, (_, code) in _DTYPES.items() if code}
FROM_SAFETENSORS = {code: name for name, code in SAFETENSORS_NAME.items()}

# Name: (bits of precision, bits of exponent, has a sign).
_REALS = {
    "bool": (1, 0, False),
    **{f"uint{bits}": (bits, 0, False) for bits in (8, 16, 32, 64)},
    **{f"int{bits}": (bits - 1, 0, True) for bits in (8, 16, 32, 64)},
    **dict.fromkeys(["float8_e4m3fn", "float8_e4m3fnuz"], (4, 4, True)),
    **dict.fromkeys(["float8_e5m2", "float8_e5m2fnuz"], (3, 5, True)),
    "float8_e8m0fnu": (1, 8, False),
    "float16": (11, 5, True),
    "bfloat16": (8, 8, True),
    "float32": (24, 8, True),
    "float64": (53, 11, True),
}
_COMPLEX = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


def can_cast(source: str, target: str) -> bool:
    return source == target or all(name in _REALS or name in _COMPLEX for name in (source, target))


def is_lossless(source: str, target: str) -> bool:
    """Whether every value of type `source` is also a value of type `target`."""
    if source == target:
        return True
    if not can_cast(source, target) or target.startswith("float8") or (source in _COMPLEX and target not in _COMPLEX):
        return False
    have, need = _REALS[_COMPLEX.get(target, target)], _REALS[_COMPLEX.get(source, source)]
    return all(a >= b for a, b in zip(have, need, strict=True))

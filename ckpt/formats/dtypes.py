"""Every dtype that safetensors has."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DType:
    code: str  # in a safetensors header
    name: str  # in torch and NumPy
    bits: int

    @property
    def is_plain_float(self) -> bool:
        """True where a stored value is the weight itself, with no scale kept elsewhere."""
        return self.code in ("F16", "BF16", "F32", "F64")

    def size_bytes(self, elements: int) -> int:
        return elements * self.bits // 8


_ALL = (
    DType("BOOL", "bool", 8),
    DType("U8", "uint8", 8),
    DType("I8", "int8", 8),
    DType("U16", "uint16", 16),
    DType("I16", "int16", 16),
    DType("U32", "uint32", 32),
    DType("I32", "int32", 32),
    DType("U64", "uint64", 64),
    DType("I64", "int64", 64),
    DType("F4", "float4_e2m1fn", 4),
    DType("F6_E2M3", "float6_e2m3fn", 6),
    DType("F6_E3M2", "float6_e3m2fn", 6),
    DType("F8_E4M3", "float8_e4m3fn", 8),
    DType("F8_E4M3FNUZ", "float8_e4m3fnuz", 8),
    DType("F8_E5M2", "float8_e5m2", 8),
    DType("F8_E5M2FNUZ", "float8_e5m2fnuz", 8),
    DType("F8_E8M0", "float8_e8m0fnu", 8),
    DType("F16", "float16", 16),
    DType("BF16", "bfloat16", 16),
    DType("F32", "float32", 32),
    DType("F64", "float64", 64),
    DType("C64", "complex64", 64),
)
BY_CODE = {dtype.code: dtype for dtype in _ALL}
BY_NAME = {dtype.name: dtype for dtype in _ALL}
F16, BF16, F32, F64 = (BY_CODE[code] for code in ("F16", "BF16", "F32", "F64"))

# What `--dtype` takes.
OUTPUT_DTYPES = {
    "float32": F32,
    "bfloat16": BF16,
    "float16": F16,
    "fp32": F32,
    "bf16": BF16,
    "fp16": F16,
}

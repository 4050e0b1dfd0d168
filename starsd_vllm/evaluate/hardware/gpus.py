"""The GPUs that we have costs for."""

from dataclasses import dataclass

GIB = 1 << 30


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: float
    bytes_per_s: float
    flops: float


GPUS = {
    "h100": Gpu("h100", 79.2 * GIB, 3.0e12, 700e12),
    "a100": Gpu("a100", 79.2 * GIB, 1.7e12, 250e12),
    "h200": Gpu("h200", 139.8 * GIB, 4.2e12, 700e12),
    "b200": Gpu("b200", 178.3 * GIB, 6.5e12, 1400e12),
}

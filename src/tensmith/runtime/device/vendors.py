"""All that differs between makers of devices."""

from dataclasses import dataclass

PRECISIONS = ("fp32", "tf32", "fp16", "bf16")
# How far a network's outputs may be from float32's: some ten times the rounding of one operand.
TOLERANCES = {"tf32": 5e-3, "fp16": 5e-3, "bf16": 4e-2}
INTERPRETER = "triton-interpreter"


@dataclass(frozen=True)
class Vendor:
    module: str | None  # Its namespace in `torch`, which is also its device type. None runs on the host.
    package: str  # What must be imported for that to exist.
    graph: str | None  # The class, in that namespace, of a captured graph.
    warps: tuple[int, ...]  # The numbers of warps that a kernel may ask for.
    grid: int  # The most tasks in one launch.
    tensor_cores_from: tuple[int, int]  # The first capability on which Triton uses them.
    needs: str


VENDORS = {
    "cuda": Vendor(
        "cuda", "torch", "CUDAGraph", (1, 2, 4, 8, 16), 2**31 - 1, (8, 0),
        "NVIDIA's driver, a CUDA build of PyTorch, and Triton: pip install 'tensmith[gpu]'",
    ),
    "mlu": Vendor(
        "mlu", "torch_mlu", "MLUGraph", (1, 4), 65_535, (0, 0),
        "an MLU370 or later with Cambricon's driver, torch_mlu and their build of Triton",
    ),
    INTERPRETER: Vendor(
        None, "torch", None, (1, 2, 4, 8, 16), 2**31 - 1, (0, 0), "PyTorch and Triton: pip install 'tensmith[gpu]'"
    ),
}  # fmt: skip


@dataclass(frozen=True)
class Hardware:
    """What kernels are generated for."""

    vendor: Vendor
    cores: int  # How many tasks it takes to occupy it.
    tensor_cores: bool = True
    wide_tiles: bool = False  # Far wider than any device could hold. They make the interpreter bearable.

    @property
    def interpreted(self) -> bool:
        return self.vendor.module is None

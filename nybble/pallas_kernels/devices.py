"""What we need to know about the device that code is being traced for."""

import dataclasses
import fnmatch

import jax


@dataclasses.dataclass(frozen=True)
class Device:
    kind: str
    compute_capability: tuple[int, int] | None = None
    """None unless this is an NVIDIA GPU."""
    cores: int = 1
    is_imaginary: bool = False
    """Whether the device is absent, so that code can be compiled for it but not run."""

    @property
    def has_kernels(self) -> bool:
        """Whether our GEMMs and their fusions run on it."""
        return self.is_hopper or self.is_blackwell

    @property
    def is_hopper(self) -> bool:
        return self.compute_capability == (9, 0)

    @property
    def is_blackwell(self) -> bool:
        """Whether this is a data-centre Blackwell GPU. Those of compute capability 12 have no `tcgen05`."""
        return self.compute_capability is not None and self.compute_capability[0] == 10

    @property
    def has_bf16_cores(self) -> bool:
        return self.compute_capability is not None and self.compute_capability >= (8, 0)

    @property
    def has_fp8_cores(self) -> bool:
        return self.compute_capability is not None and self.compute_capability >= (8, 9)

    @property
    def has_block_scaled_cores(self) -> bool:
        return self.compute_capability is not None and self.compute_capability >= (10, 0)


def current() -> Device:
    """JAX's default device, which `jax.default_device` changes."""
    default = jax.default_device.value
    device = jax.local_devices(backend=default)[0] if default is None or isinstance(default, str) else default
    major, _, minor = getattr(device, "compute_capability", "").partition(".")
    if not major.isdigit():
        return Device(device.device_kind)
    return Device(device.device_kind, (int(major), int(minor.rstrip("af"))), device.core_count, _is_imaginary(device))


def node_of(device: jax.Device) -> int:
    """Numbers the device's node, which JAX calls a slice. Imaginary GPUs have a process for each node instead."""
    return device.process_index if _is_imaginary(device) else getattr(device, "slice_index", 0)


def _is_imaginary(device: jax.Device) -> bool:
    return device.client.runtime_type == "compile_only_runtime"


@dataclasses.dataclass(frozen=True)
class Peak:
    """A datasheet's limits: dense BF16 FLOP/s, which FP8 doubles where it exists, and bytes/s to memory."""

    flops: float
    bandwidth: float


# The first of these patterns that matches a device's kind is used. GeForce cards halve their rate for float32 sums.
_PEAKS = {
    "* A[18]00*40GB": Peak(312e12, 1.555e12),
    "* A[18]00 80GB PCIe": Peak(312e12, 1.935e12),
    "* A[18]00[- ]*": Peak(312e12, 2.039e12),
    "* H[18]00 PCIe": Peak(756e12, 2.0e12),
    "* H100 NVL": Peak(835e12, 3.9e12),
    "* H[18]00*": Peak(989e12, 3.35e12),
    "* H200 NVL": Peak(835e12, 4.8e12),
    "* H200*": Peak(989e12, 4.8e12),
    "* GH200*HBM3e": Peak(989e12, 4.9e12),
    "* GH200*": Peak(989e12, 4.0e12),
    "* H20": Peak(148e12, 4.0e12),
    "* H20-3e": Peak(148e12, 4.8e12),
    "* B[23]00*": Peak(2250e12, 8e12),
    "* GB[23]00*": Peak(2500e12, 8e12),
    "* A10": Peak(125e12, 0.6e12),
    "* A40": Peak(149.7e12, 0.696e12),
    "* L4": Peak(121e12, 0.3e12),
    "* L40": Peak(181e12, 0.864e12),
    "* L40S": Peak(362e12, 0.864e12),
    "* RTX 3090": Peak(71e12, 0.936e12),
    "* RTX 4080": Peak(97.5e12, 0.717e12),
    "* RTX 4090": Peak(165.2e12, 1.008e12),
    "* RTX 5080": Peak(112.6e12, 0.96e12),
    "* RTX 5090": Peak(209.5e12, 1.792e12),
    "* RTX A6000": Peak(154.8e12, 0.768e12),
    "* RTX 6000 Ada*": Peak(364.2e12, 0.96e12),
    "* RTX PRO 6000 Blackwell Workstation*": Peak(503.8e12, 1.792e12),
}


def peak(device: jax.Device) -> Peak | None:
    return peak_of_kind(device.device_kind)


def peak_of_kind(kind: str) -> Peak | None:
    """Returns None for an unknown card, and for a slice of one."""
    matches = (limits for pattern, limits in _PEAKS.items() if fnmatch.fnmatchcase(kind, pattern))
    return None if " MIG " in kind else next(matches, None)


def peak_flops(device: jax.Device) -> float | None:
    limits = peak(device)
    return None if limits is None else limits.flops

"""The hardware and software that a measurement ran on."""

import platform
from importlib import metadata
from pathlib import Path

import torch

PACKAGES = ("torch", "transformers", "numba", "triton", "torch-ms-deform-attn", "deformops")


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()


def installed_versions() -> list[str]:
    versions = [f"Python {platform.python_version()}"]
    for package in PACKAGES:
        try:
            versions.append(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError:
            continue
    return versions


def describe(device: torch.device | str) -> str:
    """Two lines: the hardware, and the versions."""
    hardware = f"{cpu_name()} ({torch.backends.cpu.get_cpu_capability()}), torch threads: {torch.get_num_threads()}"
    if torch.device(device).type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        details = f"sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
        hardware = f"{gpu.name} ({details}); {hardware}"
    return f"{hardware}\n{', '.join(installed_versions())}"

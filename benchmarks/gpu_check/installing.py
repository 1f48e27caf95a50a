"""Put the carried packages in front of the machine's own, without a network and without changing those."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from shutil import rmtree

from benchmarks.gpu_check.folders import ROOT, SITE, WHEELS

# Arguments of Python, like all of the check's commands.
PIP_INSTALL = ("-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir")
# CUDA's standard place. torch looks for the runtime beside nvcc, and misses it if that is a wrapper script.
CUDA_LIBRARIES = Path("/usr/local/cuda/lib64")


def search_path(variable: str, first: list[Path]) -> dict[str, str]:
    folders = [*map(str, first), *filter(None, [os.environ.get(variable)])]
    return {variable: os.pathsep.join(folders)} if folders else {}


def environment() -> dict[str, str]:
    """The variables of each command. The working tree comes first, so an edit needs no new wheels."""
    # torch's headers include cuBLAS's and cuSPARSE's. A small CUDA toolkit lacks them, and torch's wheels bring them.
    headers = sorted(Path(sysconfig.get_path("platlib")).glob("nvidia/*/include"))
    return {
        **os.environ,
        **search_path("PYTHONPATH", [ROOT, ROOT / "kernels", SITE]),
        **search_path("CPLUS_INCLUDE_PATH", headers),
        **search_path("LIBRARY_PATH", [CUDA_LIBRARIES]),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "USE_HUB_KERNELS": "0",  # on CUDA, a stock model would fetch its attention kernel
    }


def install_wheels(wheels: Path = WHEELS, site: Path = SITE) -> None:
    """Once for each set of wheels. Without any, an earlier installation stays."""
    found, stamp = sorted(wheels.glob("*.whl")), site / "wheels.txt"
    names = "\n".join(wheel.name for wheel in found)
    if not found or (stamp.exists() and stamp.read_text() == names):
        return
    rmtree(site, ignore_errors=True)
    if subprocess.run([sys.executable, *PIP_INSTALL, "--target", site, *found]).returncode:
        raise SystemExit(
            f"The wheels in {wheels} could not be installed. If they are for another Python, fetch them again with "
            f"`make gpu-wheels GPU_PYTHON={sys.version_info.major}.{sys.version_info.minor}`."
        )
    stamp.write_text(names)


def original_kernel_build() -> tuple[str, ...] | None:
    """The command that compiles the original CUDA kernel, if its source was carried and it is not built yet."""
    source = next(WHEELS.glob("torch_ms_deform_attn-*.tar.gz"), None)
    if source is None or (SITE / "torch_ms_deform_attn").exists():
        return None
    return *PIP_INSTALL, "--no-build-isolation", "--target", str(SITE), str(source)

"""Fetch the packages that a GPU machine without a network lacks: python -m benchmarks.gpu_check.wheels

They come in the versions of this environment. The large ones, torch above all, must be on that machine already.
"""

import argparse
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from shutil import move, rmtree
from subprocess import check_call

from benchmarks.gpu_check.folders import ROOT, WHEELS

# What a general machine-learning image lacks or has too old, each with those of its needs that may be so too.
# No part streams, so datasets is left out: the pyarrow that it needs is twice the size of all these.
CARRIED = (
    *("transformers", "kernels", "tomlkit"),
    *("huggingface_hub", "click", "httpx2", "httpcore2", "h11", "anyio", "idna", "truststore", "typing_extensions"),
    *("jsonargparse", "docstring_parser", "typeshed_client"),
    *("accelerate", "msgspec", "pycocotools"),
)
DEFORMOPS = "deformops==3.0.1"
ORIGINAL_KERNEL = "torch-ms-deform-attn==0.1.1"  # as source: it is compiled against the other machine's torch
PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64")


def pip(*arguments: str | Path) -> None:
    check_call([sys.executable, "-m", "pip", *map(str, arguments), "--quiet", "--no-deps"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python_version", default="3.12", help="of the GPU machine")
    options = parser.parse_args()

    pinned = [f"{name}=={metadata.version(name)}" for name in CARRIED]
    target = ["--only-binary=:all:", f"--python-version={options.python_version}"]
    target += [f"--platform={platform}" for platform in PLATFORMS]
    with tempfile.TemporaryDirectory() as temporary:
        draft = Path(temporary, "wheels")
        pip("download", *pinned, DEFORMOPS, *target, "--dest", draft)
        pip("download", ORIGINAL_KERNEL, "--no-binary=:all:", "--no-build-isolation", "--dest", draft)
        pip("wheel", ROOT, "--wheel-dir", draft)  # for its metadata: the checks run the working tree's code
        rmtree(WHEELS, ignore_errors=True)
        move(draft, WHEELS)
    sizes = [path.stat().st_size for path in WHEELS.iterdir()]
    print(f"{WHEELS} has {len(sizes)} packages in {sum(sizes) / 2**20:.0f} MiB.")


if __name__ == "__main__":
    main()

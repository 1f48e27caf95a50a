"""Where the check finds what was carried, and where it writes. git ignores them all."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / "gpu-wheels"
DATA = ROOT / "gpu-data"  # `pairs/` and `blood/`, as the accuracy benchmark takes them
WORK = ROOT / "runs" / "gpu-check"
SITE = WORK / "site"  # the installed wheels

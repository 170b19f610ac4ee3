"""`python -m benchmarks [NAME ...]` runs the modules `bench_NAME.py`, or all of them."""

import platform
import subprocess
import sys
from pathlib import Path

from gyoji.core.settings import count_usable_cores

available_names = sorted(
    path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*")
)
if unknown_names := set(sys.argv[1:]) - set(available_names):
    choices = ", ".join(available_names)
    sys.exit(f"unknown benchmark {', '.join(unknown_names)}; choose from {choices}")
print(f"{platform.platform()}, {count_usable_cores()} cores, Python {platform.python_version()}")
failed_names = []
for name in sys.argv[1:] or available_names:
    print(f"\n== {name}", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.bench_{name}"]).returncode:
        failed_names.append(name)
sys.exit(f"failed benchmarks: {', '.join(failed_names)}" if failed_names else 0)

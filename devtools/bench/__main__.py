import importlib
import os
import platform
import sys

from devtools import programs

PARTS = ("serial", "admission", "waiting", "lending", "week", "dra", "scale", "agent", "views")

print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, ", end="")
print(f"Kubernetes {programs.KUBERNETES_VERSION}. GPUs are simulated.\n")
print("| Measure | Result | Target |\n| --- | --- | --- |")
for part in sys.argv[1:] or PARTS:
    for row in importlib.import_module(f"devtools.bench.{part}").measure():
        print(f"| {' | '.join(row)} |", flush=True)

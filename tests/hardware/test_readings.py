"""The NVML adapter against nvidia-smi, on a real GPU. It needs only pytest and pynvml, and changes no setting."""

import csv
import shutil
import subprocess
from contextlib import closing

import pytest

from gpufence_agent.gpus.nvml import Nvml

MIB = 2**20
FIELDS = (
    "uuid,index,name,driver_version,compute_cap,pci.bus_id,persistence_mode,memory.total,memory.used,memory.free,"
    "temperature.gpu,power.draw,ecc.errors.uncorrected.volatile.total"
)


@pytest.fixture(scope="module")
def readings():
    """The adapter's sample, and nvidia-smi's row for each UUID, with None for what it cannot read."""
    if not shutil.which("nvidia-smi") or subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode:
        pytest.skip("no NVIDIA GPU")
    with closing(Nvml()) as nvml:
        sample = nvml.sample()
        text = subprocess.check_output(
            ["nvidia-smi", f"--query-gpu={FIELDS}", "--format=csv,noheader,nounits"], text=True
        )
    print(sample, text, sep="\n")
    rows = csv.DictReader(text.splitlines(), FIELDS.split(","), skipinitialspace=True)
    return sample, {row["uuid"]: {k: None if v.startswith(("[", "N/A")) else v for k, v in row.items()} for row in rows}


def test_the_same_gpus_are_found_with_the_same_properties(readings):
    sample, rows = readings
    assert {gpu.uuid for gpu in sample.gpus} == rows.keys()
    for gpu in sample.gpus:
        row = rows[gpu.uuid]
        ours = (str(gpu.index), gpu.model, sample.driver_version, gpu.compute_capability, gpu.pci_bus_id)
        assert ours == tuple(row[name] for name in ("index", "name", "driver_version", "compute_cap", "pci.bus_id"))
        assert gpu.persistence_mode == {"Enabled": True, "Disabled": False}.get(row["persistence_mode"])


@pytest.mark.parametrize(
    ("field", "read", "within"),
    [
        ("memory.total", lambda gpu: gpu.memory and gpu.memory.total_bytes / MIB, 1),
        ("memory.free", lambda gpu: gpu.memory and gpu.memory.free_bytes / MIB, 64),
        ("memory.used", lambda gpu: gpu.memory and gpu.memory.used_bytes / MIB, 64),
        ("temperature.gpu", lambda gpu: gpu.temperature_celsius, 3),
        ("power.draw", lambda gpu: gpu.power_watts, 30),
        ("ecc.errors.uncorrected.volatile.total", lambda gpu: gpu.ecc_uncorrected, 0),
    ],
)
def test_a_reading_of_an_idle_gpu_agrees(readings, field, read, within):
    sample, rows = readings
    for gpu in sample.gpus:
        theirs = rows[gpu.uuid][field]
        assert read(gpu) == (None if theirs is None else pytest.approx(float(theirs), abs=within))

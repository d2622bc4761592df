"""The agent's readings of an idle GPU against nvidia-smi's."""

import csv
import subprocess

import pytest

from gpufence.quantities import MIB
from tests.hardware import raw
from tests.hardware.programs import SECONDS

FIELDS = (
    "uuid,index,name,driver_version,compute_cap,pci.bus_id,persistence_mode,memory.total,memory.used,memory.free,"
    "temperature.gpu,power.draw,ecc.errors.uncorrected.volatile.total"
)


@pytest.fixture
def readings(nvml, record):
    """The adapter's sample, and nvidia-smi's row for each UUID, with None for what it cannot read."""
    command = ["nvidia-smi", f"--query-gpu={FIELDS}", "--format=csv,noheader,nounits"]
    sample = record("agent", nvml.sample())
    done = subprocess.run(command, capture_output=True, text=True, timeout=SECONDS)
    record("nvidia-smi", {"fields": FIELDS, "answer": done.stdout + done.stderr})
    assert done.returncode == 0
    rows = csv.DictReader(done.stdout.splitlines(), FIELDS.split(","), skipinitialspace=True)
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


def test_version_2_of_the_memory_reading_leaves_the_reserve_out_of_used(record):
    seen = record("memory", raw.snapshot())
    first, second = seen["memory_v1"], seen["memory_v2"]
    assert isinstance(first, dict) and isinstance(second, dict)
    assert second["reserved"] + second["used"] + second["free"] == pytest.approx(second["total"], abs=MIB)
    assert first["used"] == pytest.approx(second["reserved"] + second["used"], abs=MIB)

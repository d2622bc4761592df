"""GPUs described by a YAML file. The file is read again whenever it changes, so editing it plays out a scenario."""

import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Self

import structlog
from pydantic import Field, model_validator

from gpufence.api.specs import Model, TotalMib
from gpufence.documents import read_file
from gpufence.errors import InputError
from gpufence.quantities import MIB
from gpufence_agent.sources.gpus.readings import (
    GpuReading,
    MemoryReading,
    MigReading,
    ProcessReading,
    Sample,
    has_hard_limits,
)

Percent = Annotated[int, Field(ge=0, le=100)]
Natural = Annotated[int, Field(ge=0)]
Measure = Annotated[float, Field(ge=0, allow_inf_nan=False)]
log = structlog.get_logger()


class _Process(Model):
    pid: Annotated[int, Field(gt=0)]
    memory: TotalMib = 0
    utilization_percent: Percent = 0


class _Device(Model):
    uuid: str | None = None
    memory: TotalMib
    memory_used: TotalMib = 0
    """Besides what its processes use."""
    processes: tuple[_Process, ...] = ()

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.memory_reading().free_bytes < 0:
            raise ValueError("more memory is in use than the device has")
        return self

    def memory_reading(self) -> MemoryReading:
        used = self.memory_used + sum(process.memory for process in self.processes)
        return MemoryReading(
            total_bytes=self.memory * MIB, used_bytes=used * MIB, free_bytes=(self.memory - used) * MIB
        )

    def process_readings(self, *, mps: bool, has_utilization: bool) -> tuple[ProcessReading, ...]:
        return tuple(
            ProcessReading(
                pid=process.pid,
                used_bytes=process.memory * MIB,
                is_mps_client=mps,
                sm_percent=process.utilization_percent if has_utilization else None,
            )
            for process in self.processes
        )


class _MigDevice(_Device):
    profile: str


class _Gpu(_Device):
    model: str = "GPU"
    compute_capability: str | None = None
    persistence_mode: bool = True
    temperature_celsius: int | None = None
    utilization_percent: Percent | None = None
    power_watts: Measure | None = None
    energy_joules: Measure | None = None
    uncorrected_ecc_errors: Natural | None = None
    xids: tuple[Natural, ...] = ()
    lost: bool = False
    mps: bool = False
    hard_limits: dict[str, TotalMib] = Field(default_factory=dict)
    """By container ID."""
    mig_devices: tuple[_MigDevice, ...] = ()


class _Scenario(Model):
    driver_version: str | None = None
    cuda_version: str | None = None
    gpus: tuple[_Gpu, ...]


class Simulator:
    """GPUs that are read from a YAML file."""

    def __init__(self, path: Path, *, node_name: str) -> None:
        self._path = path
        self._node_name = node_name
        self._revision = self._revision_on_disk()
        self._scenario = self._load()

    async def sample(self, containers: Sequence[str] = ()) -> Sample:
        if (revision := self._revision_on_disk()) != self._revision:
            self._revision = revision
            try:
                self._scenario = self._load()
            except InputError as error:
                log.warning("keeping the previous simulated GPUs", error=str(error))
        return Sample(
            driver_version=self._scenario.driver_version,
            cuda_version=self._scenario.cuda_version,
            gpus=tuple(self._reading(index, gpu) for index, gpu in enumerate(self._scenario.gpus)),
            simulated=True,
            can_set_hard_limits=has_hard_limits(self._scenario.driver_version),
        )

    async def aclose(self) -> None:
        pass

    def _revision_on_disk(self) -> tuple[int, ...]:
        try:
            stat = self._path.stat()
        except OSError:
            return ()
        return stat.st_ino, stat.st_mtime_ns, stat.st_size

    def _load(self) -> _Scenario:
        documents = read_file(self._path)
        if len(documents) != 1:
            raise InputError(f"{self._path}: expected one document with a list of gpus, found {len(documents)}")
        return documents[0].validate(_Scenario, documents[0].value)

    def _uuid(self, prefix: str, *position: int) -> str:
        return f"{prefix}-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{self._node_name}{position}')}"

    def _reading(self, index: int, gpu: _Gpu) -> GpuReading:
        identity = gpu.uuid or self._uuid("GPU", index)
        if gpu.lost:
            return GpuReading(index=index, uuid=identity, model=f"{gpu.model} (simulated)", fault="lost")
        return GpuReading(
            index=index,
            uuid=identity,
            minor_number=index,
            model=f"{gpu.model} (simulated)",
            compute_capability=gpu.compute_capability,
            persistence_mode=gpu.persistence_mode,
            exclusive_process_mode=gpu.mps,
            memory=gpu.memory_reading(),
            temperature_celsius=gpu.temperature_celsius,
            utilization_percent=gpu.utilization_percent,
            power_watts=gpu.power_watts,
            energy_joules=gpu.energy_joules,
            ecc_uncorrected=gpu.uncorrected_ecc_errors,
            new_xids=gpu.xids,
            needs_recovery=None if gpu.xids else False,
            hard_limits=tuple((container, mib * MIB) for container, mib in gpu.hard_limits.items()),
            mig_enabled=bool(gpu.mig_devices),
            mig_devices=tuple(
                MigReading(
                    uuid=mig.uuid or self._uuid("MIG", index, position),
                    index=position,
                    profile=mig.profile,
                    memory=mig.memory_reading(),
                    processes=mig.process_readings(mps=False, has_utilization=False),
                )
                for position, mig in enumerate(gpu.mig_devices)
            ),
            processes=None if gpu.mig_devices else gpu.process_readings(mps=gpu.mps, has_utilization=True),
        )

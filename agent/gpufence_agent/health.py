"""A GPU's status and the reasons for it."""

from gpufence.inventory import EccErrors, Health, RowRemapping, Status, worst
from gpufence_agent.gpus.readings import GpuReading

WARNING_CELSIUS = 85
CRITICAL_CELSIUS = 95
THERMAL_REASONS = frozenset({"TemperatureHigh", "TemperatureCritical", "ThermalSlowdown"})
LOST = Health(status="failed", reasons=("Lost",))
HUNG = Health(status="failed", reasons=("NvmlHung",))
UNREADABLE = Health(status="unknown", reasons=("NvmlUnavailable",))

_APPLICATION_XIDS = frozenset({13, 31, 43, 45, 68, 109})
# Those after which the GPU needs a reset: double-bit and uncontained ECC errors, a halted microcontroller, failed
# page retirement, NVLink errors, falling off the bus, GSP errors and failed initialisation.
_FATAL_XIDS = frozenset({48, 62, 64, 74, 79, 95, 119, 120, 140, 143})


def judge_health(reading: GpuReading, *, previous: Health | None, driver_reloaded: bool) -> Health:
    xids = _outstanding_xids(reading, previous, driver_reloaded=driver_reloaded)
    rows = reading.remapped_rows and RowRemapping(
        **dict(zip(RowRemapping.model_fields, reading.remapped_rows, strict=True))
    )
    temperature = reading.temperature_celsius or 0
    checks: list[tuple[object, str, Status]] = [
        (reading.fault, "Lost", "failed"),
        (rows and rows.failed, "RowRemapFailed", "failed"),
        (reading.needs_recovery, "RecoveryNeeded", "failed"),
        *((xid in _FATAL_XIDS, f"Xid{xid}", "failed") for xid in xids or ()),
        (temperature > CRITICAL_CELSIUS, "TemperatureCritical", "critical"),
        (WARNING_CELSIUS < temperature <= CRITICAL_CELSIUS, "TemperatureHigh", "warning"),
        (any("Thermal" in reason for reason in reading.throttle_reasons or ()), "ThermalSlowdown", "warning"),
        (reading.ecc_uncorrected, "UncorrectedEccErrors", "warning"),
        (rows and rows.pending, "RowRemapPending", "warning"),
        (reading.persistence_mode is False, "PersistenceModeOff", "healthy"),
    ]
    found = {reason: status for applies, reason, status in checks if applies}
    has_ecc = reading.ecc_corrected is not None or reading.ecc_uncorrected is not None
    return Health(
        status=worst(("healthy", *found.values())),
        reasons=tuple(found),
        temperature_celsius=reading.temperature_celsius,
        utilization_percent=reading.utilization_percent,
        memory_utilization_percent=reading.memory_utilization_percent,
        power_watts=None if reading.power_watts is None else round(reading.power_watts, 1),
        ecc_errors=EccErrors(corrected=reading.ecc_corrected, uncorrected=reading.ecc_uncorrected) if has_ecc else None,
        throttle_reasons=reading.throttle_reasons,
        row_remapping=rows,
        xids=xids,
    )


def _outstanding_xids(reading: GpuReading, previous: Health | None, *, driver_reloaded: bool) -> tuple[int, ...] | None:
    """An Xid is an event. A fatal one is remembered until the driver says that all is well, or is reloaded."""
    remembered = set(previous.xids or ()) if previous and not driver_reloaded else set()
    if reading.needs_recovery is False:
        remembered -= _FATAL_XIDS
    if reading.new_xids is None and not remembered:
        return None
    return tuple(sorted(remembered.union(reading.new_xids or ()) - _APPLICATION_XIDS))

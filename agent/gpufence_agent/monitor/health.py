"""A GPU's status and the reasons for it."""

from gpufence.inventory import EccErrors, Health, RowRemapping, Status, worst
from gpufence_agent.sources.gpus.readings import GpuReading

WARNING_CELSIUS = 85
CRITICAL_CELSIUS = 95
# These can come and go from one sample to the next.
PASSING_REASONS = frozenset(
    {"TemperatureHigh", "TemperatureCritical", "ThermalSlowdown", "HardwareSlowdown", "PowerBrake"}
)
FORBIDDEN = Health(status="unknown", reasons=("NoPermission",))
LOST = Health(status="failed", reasons=("Lost",))
HUNG = Health(status="failed", reasons=("NvmlHung",))
UNREADABLE = Health(status="unknown", reasons=("NvmlUnavailable",))

# How far below one of a device's own thresholds the next milder status begins.
_MARGIN_CELSIUS = 3
# NVIDIA's device plugin withdraws a GPU on any Xid but these.
_APPLICATION_XIDS = frozenset({13, 31, 43, 45, 68, 109})
# Those after which the GPU needs a reset: double-bit and uncontained ECC errors, a halted microcontroller, failed
# page retirement, NVLink errors, falling off the bus, GSP errors and failed initialisation.
_FATAL_XIDS = frozenset({48, 62, 64, 74, 79, 95, 119, 120, 140, 143})


def is_unreadable(fault: Health | None) -> bool:
    return fault is not None and UNREADABLE.reasons[0] in fault.reasons


def without_evidence(new: Health, *, previous: Health | None) -> Health:
    """For a GPU that gives no readings. Only a reading can end `failed`."""
    return previous if previous and previous.status == "failed" else new


def judge_health(reading: GpuReading, *, previous: Health | None, driver_reloaded: bool) -> Health:
    gave_readings = reading.memory is not None or reading.temperature_celsius is not None
    if previous and previous.status == "failed" and not (gave_readings or reading.fault):
        return previous
    xids = _outstanding_xids(reading, previous, driver_reloaded=driver_reloaded)
    rows = reading.remapped_rows and RowRemapping(
        **dict(zip(RowRemapping.model_fields, reading.remapped_rows, strict=True))
    )
    temperature, throttled = reading.temperature_celsius or 0, set(reading.throttle_reasons or ())
    warning_above, critical_above = _temperature_limits(reading)
    is_thermal, is_braked = any("Thermal" in each for each in throttled), "HwPowerBrakeSlowdown" in throttled
    # A query that fails is no evidence that the fault has gone.
    before = previous.reasons if previous and not driver_reloaded else ()
    checks: list[tuple[object, str, Status]] = [
        (reading.fault, "Lost", "failed"),
        (rows.failed if rows else "RowRemapFailed" in before, "RowRemapFailed", "failed"),
        (
            reading.needs_recovery or (reading.needs_recovery is None and "RecoveryNeeded" in before),
            "RecoveryNeeded",
            "failed",
        ),
        *((xid in _FATAL_XIDS, f"Xid{xid}", "failed") for xid in xids or ()),
        (temperature > critical_above, "TemperatureCritical", "critical"),
        *((xid not in _FATAL_XIDS, f"Xid{xid}", "warning") for xid in xids or ()),
        (warning_above < temperature <= critical_above, "TemperatureHigh", "warning"),
        (is_thermal, "ThermalSlowdown", "warning"),
        (is_braked, "PowerBrake", "warning"),
        # The driver also sets this with either of those two.
        ("HwSlowdown" in throttled and not (is_thermal or is_braked), "HardwareSlowdown", "warning"),
        (reading.page_retirement_pending, "PageRetirementPending", "warning"),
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


def with_warning(health: Health, reason: str) -> Health:
    return health.model_copy(update={"status": worst((health.status, "warning")), "reasons": (*health.reasons, reason)})


def _temperature_limits(reading: GpuReading) -> tuple[int, int]:
    """Above which it is a warning, and critical. Critical begins where the device slows down, and well before it
    shuts down."""
    critical = [CRITICAL_CELSIUS]
    if reading.slowdown_celsius:
        critical.append(reading.slowdown_celsius - 1)
    if reading.shutdown_celsius:
        critical.append(reading.shutdown_celsius - _MARGIN_CELSIUS - 1)
    own_maximum = reading.max_operating_celsius or WARNING_CELSIUS
    return min(WARNING_CELSIUS, own_maximum, min(critical) - _MARGIN_CELSIUS), min(critical)


def _outstanding_xids(reading: GpuReading, previous: Health | None, *, driver_reloaded: bool) -> tuple[int, ...] | None:
    """An Xid is an event, so it is remembered until a reset. A fatal one also ends when the driver says all is well."""
    remembered = set(previous.xids or ()) if previous and not driver_reloaded else set()
    if reading.needs_recovery is False:
        remembered -= _FATAL_XIDS
    if reading.new_xids is None and not remembered:
        return None
    return tuple(sorted(remembered.union(reading.new_xids or ()) - _APPLICATION_XIDS))

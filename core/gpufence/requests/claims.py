"""What a ResourceClaim, or a template for one, asks of NVIDIA's DRA driver.

A charge must be an upper bound on what the scheduler may hand out. So a request is a share only if it provably cannot
land on a GPU that is not shareable, where it would get all of it. A selector that we cannot read proves nothing.
"""

import re
from collections.abc import Iterator
from functools import reduce
from typing import Literal, NamedTuple

from gpufence.api import names
from gpufence.kube.objects import Body, Json, annotations_of, labels_of
from gpufence.quantities import MAX_CONTAINER_MIB, MAX_UNITS, QuantityError, capacity_mib
from gpufence.quota.claim_index import Claim
from gpufence.quota.consumers import bounded_name
from gpufence.quota.dimensions import EXCLUSIVE_GPUS, GPUS, MEMORY
from gpufence.quota.usage import NOTHING, Usage

Metering = Literal["with-pod", "in-use"]
"""The values of the metering label. A claim without it is charged for as long as it exists."""
SHAREABLE = "device.allowMultipleAllocations"
_MEMORY_KEYS = ("memory", f"{names.DRA_DRIVER}/memory")
_TEXT = r"""(?:'[-\w.+/ ]*'|"[-\w.+/ ]*")"""
_COMPARISON = re.compile(rf"device(?:\.\w+|\[{_TEXT}\])+(?: ?(?:==|!=) ?(?:{_TEXT}|true|false|[0-9]+))?")
_PROFILE = re.compile(
    r"device\.attributes\['gpu\.nvidia\.com'\]\.profile=='(?:[0-9]+c\.)?[0-9]+g\.([0-9]{1,4})gb[^']*'"
)


class ClaimRequest(NamedTuple):
    """The most that one claim can be given."""

    device_class: str
    """The first of NVIDIA's that it names."""
    charge: Usage
    least_share_mib: int
    """Of the shares that it may get, and 0 without any. Likewise `most_share_mib`."""
    most_share_mib: int
    largest_mig_mib: int
    unbounded: str | None
    """What in it no charge can cover."""

    @property
    def cap_mib(self) -> int:
        """The memory on each GPU that a container which uses it can be held to. 0 unless all are shares."""
        return 0 if self.charge[EXCLUSIVE_GPUS] or self.largest_mig_mib else self.most_share_mib


def claim_spec_of(body: Body) -> Json:
    spec = body.get("spec") or {}
    return spec.get("spec") or spec


def read_claim(body: Body) -> ClaimRequest | None:
    """Return None if it asks nothing of NVIDIA's driver. Raises QuantityError."""
    spec = claim_spec_of(body)
    devices = spec.get("devices") or {}
    requests = [options for request in devices.get("requests") or () if (options := list(_gpu_options(request)))]
    if spec.get("resourceClassName") in names.GPU_CLASSES:
        return ClaimRequest(spec["resourceClassName"], NOTHING, 0, 0, 0, "an API from before Kubernetes 1.31")
    if not requests:
        return None
    every = [option for options in requests for option in options]
    shares = [mib for option in every if (mib := _share_mib(option)) is not None]
    charges = (reduce(Usage.largest, map(_charge_of, options)) for options in requests)
    return ClaimRequest(
        device_class=every[0]["deviceClassName"],
        charge=reduce(Usage.plus, charges),
        least_share_mib=min(shares, default=0),
        most_share_mib=max(shares, default=0),
        largest_mig_mib=max(map(_mig_mib, every)),
        unbounded=_what_is_unbounded(every, devices.get("config") or []),
    )


def claim_record(body: Body) -> Claim | None:
    """For a stored claim. None for one that is not charged at all."""
    try:
        request = read_claim(body)
    except QuantityError:
        return None
    if request is None or request.unbounded:
        return None
    metadata, status, annotations = body["metadata"], body.get("status") or {}, annotations_of(body)
    pod_uid = ""
    match labels_of(body).get(names.METERING_LABEL):
        case "with-pod":
            pod_uid = annotations.get(names.POD_UID_ANNOTATION, "")
            # Not for being there alone: it may never have passed the ledger, if its pod went while still waiting.
            is_charged = any(each["uid"] != pod_uid for each in status.get("reservedFor") or ())
        case "in-use":
            is_charged = bool(status.get("allocation"))
        case _:
            is_charged = True
    user = bounded_name(annotations.get(names.USER_ANNOTATION, ""))
    kept_by = frozenset(each["uid"] for each in status.get("reservedFor") or () if ends_with_its_pods(body))
    identity = metadata["uid"], metadata["namespace"], metadata["name"]
    return Claim(*identity, request.charge, user, pod_uid, is_charged, kept_by)


def ends_with_its_pods(claim: Body) -> bool:
    """Whether its charge does. Any other is charged for as long as its creator keeps it."""
    return names.METERING_LABEL in labels_of(claim) or "deletionTimestamp" in claim["metadata"]


def _gpu_options(request: Json) -> Iterator[Json]:
    # Before v1beta2, the fields of `exactly` stood in the request itself.
    for option in (request, request.get("exactly") or {}, *(request.get("firstAvailable") or ())):
        if option.get("deviceClassName") in names.GPU_CLASSES:
            yield option


def _charge_of(option: Json) -> Usage:
    if (share := _share_mib(option)) is not None:
        one = Usage({GPUS: 1, MEMORY: share})
    elif size := _mig_mib(option):
        one = Usage({GPUS: 1, MEMORY: size})
    else:
        one = Usage({GPUS: 1, EXCLUSIVE_GPUS: 1})
    return one.times(min(max(1, int(option.get("count") or 1)), MAX_UNITS))


def _share_mib(option: Json) -> int | None:
    asked = (option.get("capacity") or {}).get("requests") or {}
    amounts = [capacity_mib(str(asked[key])) for key in _MEMORY_KEYS if key in asked]
    is_shareable = not {SHAREABLE, f"{SHAREABLE}==true"}.isdisjoint(_conditions_of(option))
    return max(amounts) if amounts and is_shareable and max(amounts) else None


def _mig_mib(option: Json) -> int:
    if option["deviceClassName"] != names.MIG_CLASS:
        return 0
    sizes = (int(match[1]) * 1024 for each in _conditions_of(option) if (match := _PROFILE.fullmatch(each)))
    return min(max(sizes, default=0), MAX_CONTAINER_MIB)


def _conditions_of(option: Json) -> Iterator[str]:
    """Yield what must hold of every device that it can get, in one spelling."""
    for selector in option.get("selectors") or ():
        parts = [" ".join(part.split()) for part in str((selector.get("cel") or {}).get("expression")).split("&&")]
        if all(map(_COMPARISON.fullmatch, parts)):
            yield from (part.replace(" ", "").replace('"', "'") for part in parts)


def _what_is_unbounded(options: list[Json], configs: list[Json]) -> str | None:
    if any(option.get("allocationMode") not in (None, "", "ExactCount") for option in options):
        return "allocationMode: All"
    if any(option.get("adminAccess") for option in options):
        return "adminAccess"
    for opaque in (config.get("opaque") or {} for config in configs):
        parameters = opaque.get("parameters")
        if opaque.get("driver") == names.DRA_DRIVER and isinstance(parameters, dict) and parameters.get("sharing"):
            return "a sharing configuration"
    return None

"""Warnings about a pod that is admitted, but perhaps not as its author meant."""

import difflib
import re
from collections.abc import Iterator
from itertools import islice

from gpufence.api import names
from gpufence.api.names import is_request_key
from gpufence.kube.objects import Body, Pod, annotations_of, containers_of, labels_of
from gpufence.quantities import QuantityError, format_mib, parse_memory_mib
from gpufence.quota.consumers import bounded_name
from gpufence.refusals import MAX_MESSAGES
from gpufence.requests.grants import ContainerGrant, Grant
from gpufence.requests.pods import HARD_LIMIT_VARIABLES, PLUGIN_VARIABLES
from gpufence.text import quoted

_SET_BY_USERS = (*names.REQUEST_ANNOTATIONS, *names.LINE_ANNOTATIONS)
_RECORDS = (*names.RECORD_ANNOTATIONS, *names.WORKLOAD_RECORDS, names.TICKET_ANNOTATION)
_LOOKS_LIKE_OURS = re.compile(r"gpu[-_.]?fen", re.I)


def spelling_warnings(body: Body) -> Iterator[str]:
    ours = filter(_LOOKS_LIKE_OURS.search, annotations_of(body))
    for key in islice((key for key in ours if not is_request_key(key) and key not in _RECORDS), MAX_MESSAGES):
        known = [*_SET_BY_USERS, names.USER_ANNOTATION]
        if key.partition("/")[0].count(".") > 1:
            known = [prefix + key.rpartition("/")[2][:63] for prefix in names.CONTAINER_PREFIXES]
        nearest = difflib.get_close_matches(key[:320], known, n=1, cutoff=0)[0]
        yield f"annotation {quoted(key)} is unknown and has no effect. Did you mean {quoted(nearest)}?"
    for key in labels_of(body):
        # A pod that has been through mutation, or a copy of one, has its model in a label too.
        if is_request_key(key) and not (key == names.MODEL_LABEL and names.PROJECT_LABEL in labels_of(body)):
            yield f"label {quoted(key)} has no effect: make it an annotation."


def replaced_user_warnings(pod: Pod, user: str | None) -> Iterator[str]:
    named = annotations_of(pod).get(names.USER_ANNOTATION)
    if named and user and bounded_name(named) != user:
        yield (
            f"this pod counts as {quoted(user)}, not {quoted(named)}. Only the chart's trustedCreators may name a user "
            f"in {names.USER_ANNOTATION}."
        )


def unused_key_warnings(pod: Pod, grant: Grant) -> Iterator[str]:
    cappable = {container.request.name for container in grant.containers if container.request.shareable_gpus}
    for key in filter(is_request_key, annotations_of(pod)):
        if grant.claim_caps and not grant.containers:
            # It may be what those claims were made from.
            if key != names.MEMORY_ANNOTATION or not _is_above_its_claims(annotations_of(pod)[key], grant):
                continue
            why = "its claims have a size of their own"
        elif not grant.containers:
            why = "the pod asks for no GPU"
        elif key == names.EXCLUSIVE_ANNOTATION or key in names.LINE_ANNOTATIONS:
            continue
        elif grant.exclusive and (key == names.THREADS_ANNOTATION or key.startswith(names.CONTAINER_THREADS_PREFIX)):
            why = "an exclusive pod gets whole GPUs"
        elif not cappable:
            why = "a MIG instance has the size of its profile"
        elif key not in names.REQUEST_ANNOTATIONS and key.partition("/")[2] not in cappable:
            why = "that container asks for no shareable GPU"
        else:
            continue
        yield f"annotation {quoted(key)} has no effect: {why}."


def _is_above_its_claims(amount: str, grant: Grant) -> bool:
    caps = [cap for _, cap in grant.claim_caps]
    try:
        return all(caps) and parse_memory_mib(amount) > max(caps)
    except QuantityError:
        return True


def removed_variable_warnings(pod: Pod, grant: Grant) -> Iterator[str]:
    granted = {container.request.name: container for container in grant.containers}
    for _, _, container in containers_of(pod):
        if not container.get("env") or (own := granted.get(container.get("name", ""))) is None:
            continue
        stated = {entry.get("name") for entry in container["env"]}
        why = dict.fromkeys(PLUGIN_VARIABLES, "the device plugin sets it")
        if names.QUOTA_VARIABLE not in stated:
            why |= dict.fromkeys(HARD_LIMIT_VARIABLES, "it follows from the project's hardMemoryLimit")
        if grant.exclusive or not own.request.shareable_gpus:
            why |= dict.fromkeys((names.MEMORY_VARIABLE, names.THREADS_VARIABLE), "it gets whole devices, without MPS")
        for variable, reason in why.items():
            if variable in stated:
                yield f"container {quoted(own.request.name)}: {variable} is removed, because {reason}."


def cap_warnings(container: ContainerGrant) -> Iterator[str]:
    request = container.request
    defaults = {}
    if container.memory_mib and not request.memory_mib:
        defaults[names.MEMORY_ANNOTATION] = f"{format_mib(container.memory_mib)} of GPU memory"
    if container.threads and not request.threads:
        defaults[names.THREADS_ANNOTATION] = f"{container.threads}% of threads"
    if defaults:
        yield (
            f"container {quoted(request.name)} is capped by default at {' and '.join(defaults.values())}. "
            f"To choose, annotate the pod with {' and '.join(defaults)}."
        )
    if request.shareable_gpus > 1 and (container.memory_mib or container.threads):
        yield (
            f"container {quoted(request.name)} asks for {request.shareable_gpus} capped GPUs. "
            "Shares may all be on one GPU, and a cap on memory holds only on the first. "
            f'For whole GPUs: {names.EXCLUSIVE_ANNOTATION}: "true".'
        )

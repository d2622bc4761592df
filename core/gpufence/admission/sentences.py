"""The words for each refusal: what is wrong, and on a line of its own, what to do about it."""

import shlex
from collections.abc import Sequence
from functools import singledispatch

from gpufence import refusals
from gpufence.admission.mig import smaller_profile_advice
from gpufence.api import names
from gpufence.quantities import MAX_UNITS, MIN_CONTAINER_MIB, format_mib
from gpufence.quota.dimensions import EXCLUSIVE_GPUS, GPUS, MEMORY, THREADS, format_amount
from gpufence.quota.headroom import Excess, Headroom
from gpufence.refusals import Refusal, WhyWhole
from gpufence.requests.claims import SHAREABLE
from gpufence.requests.models import MAX_CONSTRAINT_BYTES
from gpufence.requests.pod_claims import MAX_RECORDED
from gpufence.text import counted, listed, quoted

# Argo Workflows, Tekton, Flyte and Airflow wait and try again only if a 403 has the words "exceeded quota", as
# Kubernetes' own does. A pod that could never fit must not get them, or its workflow would wait for ever.
_WORTH_RETRYING = "exceeded quota for now"
_EXAMPLES = {MEMORY: f"{names.MEMORY_ANNOTATION}: 2Gi", THREADS: f'{names.THREADS_ANNOTATION}: "25"'}


@singledispatch
def describe(refusal: Refusal) -> str:
    raise NotImplementedError(f"{type(refusal).__name__} has no sentence")


def describe_in_audit(refusal: Refusal) -> str:
    """Nothing is to be retried, and a warning is one line, in which a command must come last to be copied."""
    text = describe(refusal).partition(f"\n({_WORTH_RETRYING}")[0]
    return f"Audit: Enforce would refuse this: {text}"


def _in_project(refusal: Refusal, text: str) -> str:
    return f'project "{refusal.project}": {text}' if refusal.project else text


@describe.register
def _malformed(refusal: refusals.Malformed) -> str:
    where = "" if refusal.container is None else f"container {quoted(refusal.container)}: "
    return _in_project(refusal, f"{where}{refusal.source}: {refusal.problem}.")


@describe.register
def _indirect_limit(refusal: refusals.IndirectLimit) -> str:
    return _in_project(
        refusal,
        f"container {quoted(refusal.container)}: variable {refusal.variable} comes from valueFrom or $(VAR), so it "
        f"cannot be checked.\nGive a literal value, or use the annotation {refusal.annotation}.",
    )


@describe.register
def _unknown_container(refusal: refusals.UnknownContainer) -> str:
    return _in_project(
        refusal,
        f"annotation {quoted(refusal.annotation)} names a container that does not exist.\n"
        f"The pod's containers are {listed([quoted(name) for name in refusal.containers])}.",
    )


@describe.register
def _device_variable(refusal: refusals.DeviceVariable) -> str:
    return _in_project(
        refusal,
        f"container {quoted(refusal.container)} sets {names.DEVICES_VARIABLE} but asks for no GPU, which would give it "
        "GPUs outside any quota.\nAsk for one in resources.limits (nvidia.com/gpu: 1), or remove the variable. "
        "A monitor or device plugin that must see every GPU belongs in one of the chart's exemptNamespaces.",
    )


@describe.register
def _no_project(refusal: refusals.NoProject) -> str:
    return (
        f"{refusal.kind} {quoted(refusal.container)} asks for a GPU, but namespace {quoted(refusal.namespace)} "
        "belongs to no GPUProject.\nUse one of your project's namespaces, or ask a platform admin to add this one."
    )


@describe.register
def _over_ceiling(refusal: refusals.OverCeiling) -> str:
    asked, ceiling = (format_amount(refusal.dimension, each) for each in (refusal.asked, refusal.ceiling))
    if refusal.dimension == GPUS:
        advice = f"Ask for {counted(refusal.ceiling, 'GPU')} at most"
        if refusal.asked >= MAX_UNITS:
            asked = f"{MAX_UNITS} or more"
    elif refusal.sized_resource:
        advice = smaller_profile_advice(refusal.sized_resource, most_mib=refusal.ceiling)
        asked += f" ({refusal.sized_resource})"
    else:
        advice = f"Ask for {ceiling} or less ({refusal.source})"
    where = "the GPUProject"
    if refusal.ceiling != refusal.project_ceiling:
        both = 0 < refusal.project_ceiling < refusal.asked
        where = "the GPUProject and the namespace's MPSConfig" if both else "the namespace's MPSConfig"
    return (
        f'container {quoted(refusal.container)} is over the ceiling of project "{refusal.project}": '
        f"{refusal.dimension.resource}: asked {asked}, limit {ceiling} per container.\n"
        f"{advice}, or have the ceiling raised in {where}."
    )


@describe.register
def _amount_required(refusal: refusals.AmountRequired) -> str:
    return (
        f'project "{refusal.project}" has a quota on {refusal.dimension.resource}, and container '
        f"{quoted(refusal.container)} states none.\nState it in a pod annotation, such as "
        f"{_EXAMPLES[refusal.dimension]}, or have a default set in the namespace's MPSConfig."
    )


def describe_why_whole(why: WhyWhole) -> str:
    if why.node:
        return f"its node {quoted(why.node)} hands out whole GPUs"
    return f"its {why.selector} allows only unshared nodes" if why.selector else "only unshared nodes can take it"


@describe.register
def _exclusive_not_allowed(refusal: refusals.ExclusiveNotAllowed) -> str:
    if refusal.why_whole is None:
        return (
            f'project "{refusal.project}" allows no exclusive GPUs: container {quoted(refusal.container)} asked '
            f"{refusal.gpus}, limit 0. A pod is exclusive if it is annotated {names.EXCLUSIVE_ANNOTATION}, or "
            "asks for several GPUs and states no memory or threads.\n"
            f"Ask for a capped share (annotation {names.MEMORY_ANNOTATION}), or have quota.exclusiveGpus set."
        )
    text = (
        f'project "{refusal.project}" allows no whole GPUs, and this pod would hold {refusal.gpus}: '
        f"{describe_why_whole(refusal.why_whole)}.\n"
        "Let it run on a node that shares its GPUs, or have quota.exclusiveGpus set."
    )
    if refusal.why_whole.node:
        return text
    return f"{text} To wait for such a node, state its size (annotation {names.MEMORY_ANNOTATION})."


@describe.register
def _exclusive_declined(refusal: refusals.ExclusiveDeclined) -> str:
    return (
        f'project "{refusal.project}" limits whole GPUs. This pod is annotated as not exclusive, but '
        f"{describe_why_whole(refusal.why_whole)}.\n"
        f"Remove the annotation {names.EXCLUSIVE_ANNOTATION}, or choose a node that shares its GPUs."
    )


@describe.register
def _several_units(refusal: refusals.SeveralUnits) -> str:
    if refusal.names_its_node:
        where, cure = "on its node", "remove its nodeName"
    else:
        where = "under MPS, where alone this project's capped pods may run"
        cure = f'for whole GPUs ({names.EXCLUSIVE_ANNOTATION}: "true")'
    return _in_project(
        refusal,
        f"a container asks for several shares, which the device plugin fails {where}.\nAsk for one share, or {cure}. "
        "If the plugin does allow it, have the chart's devicePlugin.severalUnitsOn changed.",
    )


def describe_excesses(excesses: Sequence[Excess]) -> str:
    return "; ".join(f"{_asked(excess)}, {_in_use(excess.room)}" for excess in excesses)


def describe_whole_quota(excesses: Sequence[Excess]) -> str:
    return "; ".join(
        f"{_asked(each)}, the whole quota is {format_amount(each.room.dimension, each.room.limit)}" for each in excesses
    )


def quota_owner(project: str, excesses: Sequence[Excess]) -> str:
    user = excesses[0].room.user
    return f'user {quoted(user)} in project "{project}"' if user else f'project "{project}"'


def _asked(excess: Excess) -> str:
    return f"{excess.room.dimension.name}: asked {format_amount(excess.room.dimension, excess.asked)}"


def _in_use(room: Headroom) -> str:
    text = f"in use {format_amount(room.dimension, room.used)} of {format_amount(room.dimension, room.limit)}"
    if room.held:
        text += f" ({format_amount(room.dimension, room.held)} of it held for users whose pods ended)"
    if room.lent:
        text += f" ({format_amount(room.dimension, room.lent)} of it lent)"
    if room.promised:
        text += f" ({format_amount(room.dimension, room.promised)} of it kept for pods that wait)"
    if room.reserved:
        text += f" ({format_amount(room.dimension, room.reserved)} of it reserved for pods that do not exist yet)"
    return text


@describe.register
def _quota_exceeded(refusal: refusals.QuotaExceeded) -> str:
    excesses, user = refusal.excesses, refusal.excesses[0].room.user
    start = f"GPU quota of {quota_owner(refusal.project, excesses)} exceeded"
    advice = [_smaller_request(refusal, excess.room) for excess in excesses]
    smaller = "; ".join(dict.fromkeys(filter(None, advice)))
    noun = "containers" if len(refusal.containers) > 1 else "container"
    containers = f"{noun} {listed([quoted(name) for name in refusal.containers])}"
    if not refusal.could_fit:
        amounts = describe_whole_quota(excesses)
        return f"{start}: {amounts}.\n{smaller or 'Ask for less'}, or have the quota raised.\n({containers})"

    # A smaller request helps only if every amount has some room left.
    if all(advice):
        fix = smaller
    elif all(room.reserved and asked <= room.limit - room.used + room.reserved for room, asked in excesses):
        fix = "Try again in a minute, when the reservations of creates that failed have expired"
    else:
        fix = "End one of these pods" if user else "Wait for one of the project's GPU pods to end"
    command = _holders_command(refusal.project, refusal.namespace, user)
    return (
        f"{start}: {describe_excesses(excesses)}.\n"
        f"{fix}, or see who holds it: {command}\n({_WORTH_RETRYING}: {containers})"
    )


def _holders_command(project: str, namespace: str, user: str | None) -> str:
    """Someone who may not look in all namespaces is shown this one."""
    whose = f" --user {shlex.quote(user)}" if user else ""
    return f"gpufence pods --project {project}{whose} -A -n {namespace}"


def _smaller_request(refusal: refusals.QuotaExceeded, room: Headroom) -> str | None:
    dimension = room.dimension.on_any_model
    if dimension in (GPUS, EXCLUSIVE_GPUS):
        return f"Ask for {counted(room.free, 'GPU')} at most" if room.free else None
    per_gpu = room.free // refusal.gpus
    each = " per GPU" if refusal.gpus > 1 else ""
    if dimension == THREADS and per_gpu:
        return f"Ask for {per_gpu} or less{each} (annotation {names.THREADS_ANNOTATION})"
    if dimension == MEMORY and per_gpu >= MIN_CONTAINER_MIB:
        if refusal.sized_resource:
            return smaller_profile_advice(refusal.sized_resource, most_mib=per_gpu) if per_gpu >= 1024 else None
        return f"Ask for {format_mib(per_gpu)} or less{each} (annotation {names.MEMORY_ANNOTATION})"
    return None


@describe.register
def _line_full(refusal: refusals.LineFull) -> str:
    return (
        f'the line of project "{refusal.project}" is full: {refusal.pods} pods are waiting for GPU quota.\n'
        f"Create this one when some have started. See: gpufence queue -n {refusal.namespace}\n({_WORTH_RETRYING})"
    )


@describe.register
def _gang_without_name(refusal: refusals.GangWithoutName) -> str:
    return _in_project(
        refusal,
        f"this pod has {names.GANG_SIZE_ANNOTATION}, but no owner or group label says who is in its gang.\n"
        f"Give all its members the annotation {names.GANG_ANNOTATION}, with one name.",
    )


@describe.register
def _not_mutated(refusal: refusals.NotMutated) -> str:
    if not refusal.paths and not refusal.variables:
        return (
            "gpufence has granted this pod nothing: another mutating webhook added a GPU after gpufence had passed it "
            "over.\nHave a platform admin rename that webhook's configuration, so that it sorts before gpufence."
        )
    variables = (f"{name} in container {quoted(container)}" for name, container in refusal.variables)
    return (
        f"the pod does not carry what gpufence grants it: {listed([*refusal.paths, *variables])}.\n"
        "Try again, in case the project's policy changed just now. If it recurs, another mutating webhook is undoing "
        "gpufence's changes."
    )


@describe.register
def _unmetered_claim(refusal: refusals.UnmeteredClaim) -> str:
    return _in_project(
        refusal,
        f"this {refusal.kind} asks for device class {quoted(refusal.device_class)} with {refusal.cause}, which no GPU "
        "quota can count.\nAsk for a number of devices and nothing more, or for nvidia.com/gpu in resources.limits, or "
        "ask a platform admin to set the chart's unmeteredClaims to Allow.",
    )


@describe.register
def _claim_over_ceiling(refusal: refusals.ClaimOverCeiling) -> str:
    if refusal.dimension == EXCLUSIVE_GPUS:
        return (
            f'project "{refusal.project}" allows no exclusive GPUs, and claim {quoted(refusal.claim)} could get '
            f"{refusal.asked}.\nFor a share, ask for memory in capacity.requests, with the selector {SHAREABLE}. Or "
            "have quota.exclusiveGpus set."
        )
    asked, ceiling = (format_amount(refusal.dimension, each) for each in (refusal.asked, refusal.ceiling))
    return (
        f'claim {quoted(refusal.claim)} is over the ceiling of project "{refusal.project}": '
        f"{refusal.dimension.resource}: asked {asked}, limit {ceiling}.\n"
        f"Ask for {ceiling} or less, or have the ceiling raised."
    )


@describe.register
def _claim_over_quota(refusal: refusals.ClaimOverQuota) -> str:
    start = f"GPU quota of {quota_owner(refusal.project, refusal.excesses)} exceeded"
    claim = f"claim {quoted(refusal.claim)}"
    if not refusal.could_fit:
        advice = "Ask for less, or have the quota raised."
        if refusal.could_be_lent:
            advice += " To borrow it, create a claim template, and then a preemptible pod."
        return f"{start}: {describe_whole_quota(refusal.excesses)}.\n{advice}\n({claim})"
    return (
        f"{start}: {describe_excesses(refusal.excesses)}.\nDelete a claim or end a pod, or see who holds it: "
        f"{_holders_command(refusal.project, refusal.namespace, None)}\n({_WORTH_RETRYING}: {claim})"
    )


@describe.register
def _no_hard_limit(refusal: refusals.NoHardLimit) -> str:
    start = f'project "{refusal.project}" has hardMemoryLimit, but'
    if refusal.node:
        return f"{start} node {quoted(refusal.node)} cannot set one.\nRemove the nodeName, or name another node."
    return (
        f"{start} the claim or template behind {quoted(refusal.claim)} cannot be found, so its limit is not known.\n"
        f"Create it first. A pod can have {MAX_RECORDED} claims."
    )


@describe.register
def _no_model(refusal: refusals.NoModel) -> str:
    subject, models = quoted(refusal.subject), listed(refusal.models, most=16)
    which = f"the model {models}" if len(refusal.models) == 1 else f"the models {models}"
    if refusal.cause == "unknown":
        advice = f"It has {which} (annotation {names.MODEL_ANNOTATION})."
        return f'project "{refusal.project}" has no model {subject}.\n{advice}'
    problem = {
        "selector": "its nodeSelector or affinity allows only other nodes.\nRemove that, or have the model added.",
        "node": f"node {subject} is not a GPU node of that kind.\nRemove the nodeName, or name another node.",
        "claim": f"the claim or template behind {subject} cannot be found.\nCreate it before the pod.",
        "unpinned": "it was admitted without this GPU claim, and so without a model.\nCreate the pod again.",
        "length": "its nodeSelector, affinity and tolerations are too long to choose by.\n"
        f"Keep them within {MAX_CONSTRAINT_BYTES // 2048} KiB.",
    }[refusal.cause]
    return _in_project(refusal, f"this pod may use only {which}, and {problem}")


@describe.register
def _cannot_allocate(refusal: refusals.CannotAllocate) -> str:
    return f'project "{refusal.project}" has allocation: DRA, but {refusal.lack}.\n{refusal.cure}.'


@describe.register
def _namespace_taken(refusal: refusals.NamespaceTaken) -> str:
    return (
        f'spec.namespaces: "{refusal.namespace}" is already listed by project "{refusal.owner}". Remove it there first.'
    )


@describe.register
def _config_over_ceiling(refusal: refusals.ConfigOverCeiling) -> str:
    amount, ceiling = (format_amount(refusal.dimension, each) for each in (refusal.amount, refusal.ceiling))
    whose = f'the ceiling of project "{refusal.project}"' if refusal.project else "spec.max"
    return (
        f"spec.{refusal.section}.{refusal.dimension.resource}: {amount} is above {whose}, {ceiling}. "
        f"Set {ceiling} or less."
    )

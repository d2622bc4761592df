"""The checks on the pods that exist."""

from collections import defaultdict
from collections.abc import Iterator

from gpufence.admission.node_advice import why_nowhere
from gpufence.admission.placement import candidates, mounts_own_shm
from gpufence.admission.sentences import describe
from gpufence.admission.stranded import waits_for_a_node, why_no_node
from gpufence.api.statuses import project_status_of
from gpufence.kube.objects import Pod
from gpufence.quota.codec import decode_ledger
from gpufence.quota.headroom import InUse, headroom, overdrawn
from gpufence.quota.usage import Usage
from gpufence.requests.pods import read_request
from gpufence.text import counted, quoted
from gpufence_cli.doctor.checks import Check, Facts


def _name(pod: Pod) -> str:
    return f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"


def _unassigned_namespaces(facts: Facts) -> Iterator[str]:
    counts: defaultdict[str, int] = defaultdict(int)
    for pod in facts.pods:
        namespace = pod["metadata"]["namespace"]
        if facts.state.context(namespace).policy is None and read_request(pod, facts.state.settings).uses_gpus:
            counts[namespace] += 1
    yield from (f"{namespace} has {counted(count, 'GPU pod')}" for namespace, count in sorted(counts.items()))


def _would_be_refused(facts: Facts) -> Iterator[str]:
    for pod, _, decision in facts.verdicts:
        for refusal in decision.verdict.refusals[:1]:
            if refusal.reason != "NoProject":
                yield f"{_name(pod)}: {describe(refusal).splitlines()[0]}"
    for name, body in facts.state.bodies.items():
        project, status = facts.state.projects[name], project_status_of(body)
        ledger = decode_ledger(status.get("ledger", ""))
        in_use = ledger.used if ledger else Usage.from_json(status.get("used", {}))
        if over := overdrawn(headroom(project, None, InUse(in_use))):
            yield f"project {name} is over its quota of {', '.join(over)}"
        for user, used in ledger.users.items() if ledger else ():
            if over := overdrawn(headroom(project, user, InUse(user=used))):
                yield f"user {quoted(user)} in project {name} is over their limit of {', '.join(over)}"


def _would_be_stranded(facts: Facts) -> Iterator[str]:
    for stored, (pod, context, (grant, verdict)) in zip(facts.pods, facts.verdicts, strict=True):
        if context.project and context.reach_of and not verdict.refusals and not waits_for_a_node(stored):
            reach = context.reach_of(pod)
            # A failed node has a check of its own, and is no matter of policy.
            if not candidates(pod, grant, reach) and (why := why_nowhere(pod, grant, context.project, reach)):
                yield f"{_name(pod)}: {why}"


def _stranded(facts: Facts) -> Iterator[str]:
    for pod in filter(waits_for_a_node, facts.pods):
        context = facts.state.context(pod["metadata"]["namespace"])
        reach = context.reach_of(pod) if context.reach_of else None
        if why := why_no_node(pod, context, reach=reach, nodes=facts.nodes):
            yield f"{_name(pod)}: {why}"


def _mixed_uids(facts: Facts) -> Iterator[str]:
    by_node: defaultdict[str, dict[object, str]] = defaultdict(dict)
    for pod, container in facts.gpu_containers_on_mps():
        contexts = (each.get("securityContext") or {} for each in (container, pod["spec"]))
        uid = next((each["runAsUser"] for each in contexts if "runAsUser" in each), "that of its image")
        by_node[pod["spec"]["nodeName"]].setdefault(uid, _name(pod))
    for node, clients in sorted(by_node.items()):
        if len(clients) > 1:
            yield f"{node}: {'; '.join(f'{pod} has UID {uid}' for uid, pod in clients.items())}"


def _own_shared_memory(facts: Facts) -> Iterator[str]:
    for pod, container in facts.gpu_containers_on_mps():
        if mounts_own_shm(container):
            yield f"{_name(pod)}, container {container['name']}"


CHECKS = (
    Check(
        "GPU pods outside any project",
        _unassigned_namespaces,
        "warning",
        "Add each to a GPUProject, or to the chart's exemptNamespaces.",
    ),
    Check(
        "What Enforce would refuse among running pods",
        _would_be_refused,
        "warning",
        "Change these pods or raise the limits, before they are next created.",
    ),
    Check(
        "What Enforce would leave without a node",
        _would_be_stranded,
        "warning",
        "Change these pods or their project, before they are next created.",
    ),
    Check(
        "Pending pods that no node can take",
        _stranded,
        "warning",
        "Change each as it says and create it again, unless an autoscaler is adding a node for it.",
    ),
    Check(
        "UIDs of MPS clients",
        _mixed_uids,
        "warning",
        "An MPS server serves one UID at a time, and the others wait. Give them one runAsUser.",
    ),
    Check(
        "/dev/shm of MPS clients",
        _own_shared_memory,
        "warning",
        "Remove that mount: MPS clients must share /dev/shm with the daemon.",
    ),
)

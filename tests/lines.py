"""Looking at a line from outside, on a real API server."""

from collections import Counter
from contextlib import contextmanager

from devtools.local.rest import path_of
from devtools.waiting import wait_for
from gpufence.api import names
from gpufence.kube.conditions import find_condition
from gpufence.kube.objects import gates_of
from tests.builders import GPU
from tests.watching import looking

ENDS = {"restartPolicy": "Never"}


def gang(size, name=None, **more):
    annotations = {names.GANG_SIZE_ANNOTATION: str(size)} | ({names.GANG_ANNOTATION: name} if name else {})
    return {"annotations": annotations | more}


def is_gated(pod):
    return names.QUOTA_GATE in gates_of(pod)


def path_to(pod):
    return path_of({"apiVersion": "v1", "kind": "Pod"} | pod)


def names_of(pods):
    return sorted(pod["metadata"]["name"] for pod in pods)


def released(team):
    return [pod for pod in team.live_pods() if not is_gated(pod)]


def wait_for_released(team, count, seconds=30):
    return wait_for(lambda: len(pods := released(team)) == count and pods, f"{count} released pods", seconds=seconds)


def wait_for_line(team, count):
    wait_for(lambda: team.status().get("waitingPods", 0) == count, f"{count} pods to wait")


def finish(rest, *pods):
    for pod in pods:
        # A kubelet that is just starting it would put its phase back.
        wait_for(lambda pod=pod: rest.get(path_to(pod))["status"]["phase"] == "Running")
        rest.patch(f"{path_to(pod)}/status", {"status": {"phase": "Succeeded"}}).checked()


def message_of(rest, pod):
    def told():
        message = find_condition(rest.get(path_to(pod)), "PodScheduled").get("message", "")
        return "gpufence" in message and message

    return wait_for(told, "the pod to say why it waits")


def events_of(team, reason):
    return team.rest.items(f"/api/v1/namespaces/{team.namespace}/events?fieldSelector=reason={reason}")


@contextmanager
def never_over(team, gpus, *, per_user=None):
    """Checks consistent lists of the team's one namespace, for as long as the block runs."""
    most = Counter()

    def look():
        held = Counter()
        for pod in released(team):
            for holder in ("all", pod["metadata"]["annotations"][names.USER_ANNOTATION]):
                held[holder] += int(pod["spec"]["containers"][0]["resources"]["limits"][GPU])
        most.update(held - most)

    with looking(look, every=0.02):
        yield
    assert 0 < most.pop("all") <= gpus
    assert max(most.values()) <= (per_user or gpus)


def leader_of(installation):
    return wait_for(lambda: next((each for each in installation.webhooks if each.metric("gpufence_accountant")), None))

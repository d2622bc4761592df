"""`gpufence run`: one GPU pod, from flags."""

import asyncio
import re
import shlex
import time
from dataclasses import dataclass
from typing import cast

from gpufence.admission.decision import decide
from gpufence.admission.sentences import describe_excesses
from gpufence.api import names
from gpufence.errors import InputError
from gpufence.kube.client import Api
from gpufence.kube.errors import ApiError
from gpufence.kube.objects import Json, Pod, gates_of, variable_of
from gpufence.quantities import QuantityError, parse_memory_mib, parse_percentage
from gpufence.quota.headroom import excesses_of_each, headroom
from gpufence.requests.models import pinned_model
from gpufence.requests.preemption import is_preemptible, lender_of
from gpufence.text import quoted
from gpufence_cli.cluster_state import ask_webhook
from gpufence_cli.failures import complain
from gpufence_cli.options import Format
from gpufence_cli.rendering import is_for_programs, print_document, say

GPU = "nvidia.com/gpu"
MIG_PREFIX = "nvidia.com/mig-"
_RELEASE_SECONDS = 1.5
_FLAGS = {
    names.MEMORY_ANNOTATION: "--memory",
    names.THREADS_ANNOTATION: "--threads",
    names.EXCLUSIVE_ANNOTATION: "--exclusive",
    names.PREEMPTIBLE_ANNOTATION: "--preemptible",
    names.MODEL_ANNOTATION: "--model",
}


@dataclass(frozen=True, kw_only=True)
class Request:
    """The pod that `gpufence run` is to create."""

    name: str
    image: str
    command: tuple[str, ...] = ()
    gpus: int = 1
    mig: str | None = None
    memory: str | None = None
    threads: str | None = None
    exclusive: bool = False
    resource: str = GPU
    model: str | None = None
    preemptible: bool = False
    priority_class: str | None = None

    def check(self) -> None:
        if self.mig is not None and not re.fullmatch(r"(\d+c\.)?\d+g\.\d+gb[-.\w]*", self.mig):
            raise InputError(f"--mig: {quoted(self.mig)} is not a MIG profile: write one such as 1g.10gb")
        capped = self.memory is not None or self.threads is not None
        if sum((self.mig is not None, self.exclusive, capped)) > 1:
            raise InputError("choose one of --mig, --exclusive, or a share with --memory and --threads")
        for flag, text, parse in (
            ("--memory", self.memory, parse_memory_mib),
            ("--threads", self.threads, parse_percentage),
        ):
            try:
                parse("0" if text is None else text)
            except QuantityError as error:
                raise InputError(f"{flag}: {error}") from error

    def command_line(self, namespace: str) -> str:
        flags = {
            "--gpus": str(self.gpus) if self.gpus != 1 else None,
            "--mig": self.mig,
            "--memory": self.memory,
            "--threads": self.threads,
            "--resource": self.resource if self.resource != GPU else None,
            "--model": self.model,
            "--priority-class": self.priority_class,
        }
        words = ["gpufence", "run", self.name, "-n", namespace, "--image", self.image]
        words += [word for flag, value in flags.items() if value is not None for word in (flag, value)]
        if self.exclusive:
            words.append("--exclusive")
        if self.preemptible:
            words.append("--preemptible")
        if self.command:
            words += ["--", *self.command]
        return shlex.join(words)

    @property
    def is_a_share(self) -> bool:
        is_capped = self.memory is not None or self.threads is not None
        return not (self.mig or self.exclusive) and (
            is_capped or self.gpus == 1 or names.is_always_shared(self.resource)
        )

    def pod(self, *, host_ipc: bool = False) -> Json:
        stated = {
            names.MEMORY_ANNOTATION: self.memory,
            names.THREADS_ANNOTATION: self.threads,
            names.EXCLUSIVE_ANNOTATION: "true" if self.exclusive else None,
            names.MODEL_ANNOTATION: self.model,
            names.PREEMPTIBLE_ANNOTATION: "true" if self.preemptible else None,
        }
        container = {
            "name": "main",
            "image": self.image,
            # The kubelet would expand $(NAME) and halve $$.
            "command": [word.replace("$", "$$") for word in self.command],
            "resources": {"limits": {MIG_PREFIX + self.mig if self.mig else self.resource: str(self.gpus)}},
        }
        return {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {
                "name": self.name,
                "annotations": {key: value for key, value in stated.items() if value is not None},
            },
            "spec": {
                "restartPolicy": "Never",
                "containers": [container],
                "tolerations": [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}],
                **({"hostIPC": True} if host_ipc else {}),
                **({"priorityClassName": self.priority_class} if self.priority_class else {}),
            },
        }


def in_flags(message: str) -> str:
    """The webhook's advice names annotations, which someone who uses this command has never seen."""
    message = (
        re.sub(r'\n\(.*container "main"\)', "", message).replace("\n", " ").replace("annotate the pod with", "use")
    )
    message = message.replace(" in a pod annotation, such as ", ", such as with ")
    for key, flag in _FLAGS.items():
        message = re.sub(rf'(annotation )?{re.escape(key)}(: "true"|:)?', flag, message)
    return message


async def _needs_host_ipc(api: Api) -> bool:
    """GKE's MPS needs it. It weakens a pod's isolation, so it is set only where the pod may meet that."""
    if (view := await ask_webhook(api, api.namespace)) is None:
        return False
    project = view.context().project
    only_mps = project is not None and project.spec.capped_pods_run_on == "MPS"
    return any(node.is_gke_mps for node in view.known_nodes) or (only_mps and view.settings.device_plugin == "GKE")


async def _foretell_wait(api: Api, pod: Pod) -> str | None:
    view = await ask_webhook(api, api.namespace)
    if view is None or (project := view.context().project) is None:
        return None
    charges = decide(pod, view.context(), mutated=True).grant.charges
    found = excesses_of_each(headroom(project, view.user, view.in_use), charges)
    verb = "borrow or wait for" if project.pool and is_preemptible(pod) else "wait for"
    return f"It would {verb} GPU quota: {describe_excesses(found)}." if found else None


async def _once_released(api: Api, pod: Pod) -> Pod:
    """Every pod of a project that waits begins behind the gate, and one that fits is released at once."""
    deadline = time.monotonic() + _RELEASE_SECONDS
    while names.QUOTA_GATE in gates_of(pod) and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
        pod = await api.find(f"/api/v1/namespaces/{api.namespace}/pods/{pod['metadata']['name']}") or pod
    return pod


async def _tell_of_its_quota(api: Api, pod: Pod, *, dry_run: bool) -> None:
    pod = pod if dry_run else await _once_released(api, pod)
    if model := pinned_model(pod):
        say(f"  model {model}")
    if lender := lender_of(pod):
        say(f"It runs on the quota of project {lender}, which may take that back.")
    elif names.QUOTA_GATE not in gates_of(pod):
        return
    elif not dry_run:
        say(f"It waits for GPU quota. See its place in the line: gpufence queue -n {api.namespace}")
    elif wait := await _foretell_wait(api, pod):
        say(wait)


async def create_pod(api: Api, request: Request, *, dry_run: bool, output: Format) -> None:
    body = request.pod(host_ipc=request.is_a_share and await _needs_host_ipc(api))
    api.on_warning = lambda warning: complain(in_flags(warning), prefix="warning")
    params = {"dryRun": "All"} if dry_run else {}
    try:
        pod = await api.request("POST", f"/api/v1/namespaces/{api.namespace}/pods", body, params=params)
    except ApiError as error:
        raise ApiError(
            error.status, in_flags(str(error).rpartition('gpufence.dev" denied the request: ')[2])
        ) from error
    if not variable_of(pod["spec"]["containers"][0], names.QUOTA_VARIABLE):
        why = "the resource is not metered, the namespace is exempt or in Audit, or admission is off"
        complain(f"this pod got no limits: {why}", prefix="warning")
    if is_for_programs(output):
        print_document(pod | {"metadata": {k: v for k, v in pod["metadata"].items() if k != "managedFields"}}, output)
        return
    say(f"pod/{request.name} {'would be created' if dry_run else 'created'} in namespace {api.namespace}")
    for claim in pod["spec"].get("resourceClaims", ()):
        say(f"  claim from {claim.get('resourceClaimTemplateName')}")
    for name in (names.MEMORY_VARIABLE, names.THREADS_VARIABLE, names.HARD_LIMIT_VARIABLE):
        if entry := variable_of(pod["spec"]["containers"][0], name):
            say(f"  {name}={entry['value']}")
    await _tell_of_its_quota(api, cast(Pod, pod), dry_run=dry_run)
    if not dry_run:
        say(f"Once it runs, follow it: kubectl logs -f -n {api.namespace} {request.name}")

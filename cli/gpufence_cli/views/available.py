"""`gpufence available`: the largest thing that could start now."""

from gpufence.admission.quota_view import QuotaView
from gpufence.api import names
from gpufence.errors import InputError, UnhealthyError
from gpufence.kube.client import Api
from gpufence.kube.objects import Json
from gpufence.quantities import format_mib
from gpufence.quota.policy import Policy
from gpufence.quota.usage import NOTHING
from gpufence.text import counted, listed, quoted
from gpufence_cli.cluster_state import own_name, read_cluster_state
from gpufence_cli.enforcement import warn_unless_enforced
from gpufence_cli.failures import REFUSED, complain
from gpufence_cli.options import Format
from gpufence_cli.rendering import is_for_programs, print_document, say
from gpufence_cli.tables import print_table
from gpufence_cli.views.offers import Offer, offers
from gpufence_cli.views.reservations import print_holds, print_reservations, reservation_entry


async def find_quota_view(api: Api, user: str | None = None) -> tuple[QuotaView, Policy, bool]:
    """The last value says whether projects are hidden from the caller."""
    state, me = await read_cluster_state(api, namespaces=[api.namespace]), await own_name(api)
    if state.answers and user not in (None, me):
        raise UnhealthyError("you may not read GPUProjects, so you can ask only about yourself")
    view = state.quota_view(api.namespace, user or me)
    if (policy := view.context().policy) is None:
        why = "is exempt from gpufence" if api.namespace in state.settings.exempt else "belongs to no GPUProject"
        raise UnhealthyError(f"namespace {api.namespace} {why}: choose one of your project's with -n")
    if not state.answers:
        await warn_unless_enforced(api, api.namespace)
    return view, policy, bool(state.answers)


def of_model(name: str | None, found: list[Offer], policy: Policy) -> list[Offer]:
    known = [model.name for model in policy.project.models]
    if name not in (None, *known):
        raise InputError(
            f"project {policy.project.name} has no model {quoted(name)}. It lists {listed(known) or 'none'}"
        )
    return [offer for offer in found if name in (None, offer.model)]


async def show_available(api: Api, *, user: str | None, model: str | None, output: Format) -> int:
    view, policy, hidden = await find_quota_view(api, user)
    found = of_model(model, offers(view, policy), policy)
    if not is_for_programs(output):
        audit = ", in Audit: this is what Enforce would allow" if view.context().audit else ""
        say(f"For {view.user} in namespace {view.namespace} (project {view.project}{audit}):")
        print_table(("KIND", "LARGEST NOW", "LIMITED BY"), [row for offer in found for row in _rows(offer)])
        print_holds({"project": view.project, **hold} for hold in view.holds)
        print_reservations([reservation_entry(policy.project.name, each) for each in view.reserved])
        if view.context().waits:
            ahead = (
                f"The line has {counted(view.waiting_pods, 'pod')}, which may go first"
                if view.waiting_pods
                else "Nobody waits now"
            )
            say(f"A pod that does not fit waits for its turn. {ahead}.")
        if view.lent != NOTHING:
            say("A pod that needs quota which is lent takes it back, once the loan has run for its minRuntime.")
        if policy.project.pool:
            say(f"With --preemptible, it may also borrow idle quota in pool {policy.project.pool}.")
    else:
        about: Json = {"user": view.user, "namespace": view.namespace, "project": view.project}
        about |= {"whenFull": policy.project.spec.when_full, "waitingPods": view.waiting_pods}
        print_document(about | {"offers": list(map(_document, found))}, output)
    if hidden:
        complain("who holds the rest of the quota. The ClusterRole gpufence-viewer shows it.", prefix="hidden")
    return 0 if view.context().audit or any(offer.now.most for offer in found) else REFUSED


def _rows(offer: Offer) -> list[list[str]]:
    kind = f"{offer.kind} ({offer.resource})" if names.is_always_shared(offer.resource) else offer.kind
    if offer.model:
        kind = f"{offer.model} {kind}"
    if not offer.now.most:
        return [[kind, "none", offer.now.why]]
    if offer.kind != "share":
        return [[kind, counted(offer.now.most, "GPU" if offer.kind == "whole" else "instance"), offer.now.why]]
    memory, threads = offer.memory_mib, offer.threads
    return [
        [kind, *((format_mib(memory.most), memory.why) if memory else ("any memory", "-"))],
        [
            "",
            *(
                (f"{min(threads.most, 100)}% of threads", threads.why if threads.most < 100 else "-")
                if threads
                else ("all threads", "-")
            ),
        ],
    ]


def _document(offer: Offer) -> Json:
    document = {"kind": offer.kind, "resource": offer.resource, "gpus": offer.now.most, "gpusLimitedBy": offer.now.why}
    if offer.model:
        document["model"] = offer.model
    if memory := offer.memory_mib:
        document |= {"memory": format_mib(memory.most), "memoryLimitedBy": memory.why}
    if threads := offer.threads:
        document |= {"threadPercentage": min(threads.most, 100), "threadPercentageLimitedBy": threads.why}
    return document

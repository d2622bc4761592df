"""`gpufence run --guided`: a few questions in place of flags. They go to standard error, and results do not."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import typer

from gpufence.admission.quota_view import QuotaView
from gpufence.errors import InputError, UnhealthyError
from gpufence.quantities import MIN_CONTAINER_MIB, QuantityError, format_mib, parse_memory_mib, parse_percentage
from gpufence.quota.policy import Policy
from gpufence.text import counted
from gpufence_cli.cluster import on_cluster
from gpufence_cli.options import Target, dns_name
from gpufence_cli.rendering import say
from gpufence_cli.run import MIG_PREFIX, Request
from gpufence_cli.views.available import find_quota_view, of_model
from gpufence_cli.views.offers import NO_NODE, Bound, Offer, offers_worth_waiting_for

_MAX_COUNTS_OFFERED = 8
_FIRST_MEMORY_MIB = 4096
_FIRST_THREADS = 25


def tell(line: str = "") -> None:
    say(line, err=True)


def ask_for(request: Request, target: Target, *, dry_run: bool) -> Request:
    plain = Request(name=request.name, image=request.image, command=request.command)
    if request != replace(
        plain, model=request.model, preemptible=request.preemptible, priority_class=request.priority_class
    ):
        raise InputError("--guided asks about the GPU itself: leave out the flags that describe it")
    view, policy, _ = on_cluster(target, find_quota_view)
    request = _ask_about_gpus(request, view, policy)
    name = request.name or typer.prompt("A name for the pod", value_proc=dns_name, err=True)
    request = replace(request, name=name, image=request.image or typer.prompt("Its image", err=True).strip())
    tell()
    tell("The same, without the questions:")
    tell(f"  {request.command_line(view.namespace)}")
    if not dry_run:
        typer.confirm("Create it?", default=True, abort=True, err=True)
    return request


def _ask_about_gpus(request: Request, view: QuotaView, policy: Policy) -> Request:
    found = of_model(request.model, offers_worth_waiting_for(view, policy), policy)
    possible = [offer for offer in found if offer.allowed.most]
    if not possible:
        raise UnhealthyError(f"you can start no GPU pod now: limited by {found[0].allowed.why}")
    tell(f"Starting a GPU pod for {view.user} in namespace {view.namespace} (project {view.project}).")
    for offer in found:
        if not offer.allowed.most:
            tell(f"Not offered: {offer.kind}{_on_its_model(offer)}, limited by {offer.allowed.why}.")
    first_free = next((index for index, offer in enumerate(possible) if offer.now.most), 0)
    offer = possible[_choose("Which kind of GPU?", list(map(_explain_kind, possible)), default=first_free)]

    counts = range(1, min(offer.allowed.most, _MAX_COUNTS_OFFERED) + 1)
    question = f"How many? (at most {offer.allowed.most}: {offer.allowed.why})"
    gpus = 1 if len(counts) == 1 else counts[_choose(question, [_explain_count(offer, n) for n in counts], default=0)]
    request = replace(request, gpus=gpus, model=offer.model)
    if offer.kind == "whole":
        return replace(request, resource=offer.resource, exclusive=True)
    if offer.kind != "share":
        is_mig = offer.resource.startswith(MIG_PREFIX)
        return (
            replace(request, mig=offer.resource.removeprefix(MIG_PREFIX))
            if is_mig
            else replace(request, resource=offer.resource)
        )

    limits = policy.limits
    first = limits.default_memory_mib or _FIRST_MEMORY_MIB
    memory = _amount(
        "GPU memory", parse_memory_mib, format_mib, first=first, least=MIN_CONTAINER_MIB, bound=offer.memory_mib
    )
    threads = None
    if offer.threads:
        bound, first = min(offer.threads, Bound(100, "one GPU")), limits.default_threads or _FIRST_THREADS
        threads = _amount("Percentage of its threads", parse_percentage, str, first=first, least=1, bound=bound)
    return replace(request, resource=offer.resource, memory=memory, threads=threads)


def _on_its_model(offer: Offer) -> str:
    return f" of model {offer.model}" if offer.model else ""


def _explain_kind(offer: Offer) -> str:
    model = _on_its_model(offer)
    what = {
        "share": f"A share of a GPU{model}: capped memory and threads. For notebooks, inference and small jobs.",
        "whole": f"Whole GPUs{model}: no limits and no neighbours. For large training runs.",
    }.get(offer.kind, f"{offer.kind}{model}: a slice of fixed size, isolated in hardware.")
    if offer.now.most:
        return what
    if offer.now.why == NO_NODE:
        return f"{what} No node has any, so the pod would run only if an autoscaler adds one."
    return f"{what} None is free now, so the pod would wait."


def _explain_count(offer: Offer, count: int) -> str:
    units = counted(count, {"share": "share", "whole": "GPU"}.get(offer.kind, "instance"))
    why = "(recommended): enough for most programs, and the soonest to start"
    if count > 1:
        why = "if your program is written for several" if offer.kind == "whole" else "for separate processes, one each"
    if count > offer.now.most:
        return f"{units} {why}. Not free now, so the pod would wait."
    return f"{units} {why}."


def _choose(question: str, choices: Sequence[str], *, default: int) -> int:
    tell()
    tell(question)
    for number, choice in enumerate(choices, 1):
        tell(f"  {number}) {choice}")
    numbers = [str(number) for number in range(1, len(choices) + 1)]
    while (answer := typer.prompt("Choose", default=numbers[default], err=True).strip()) not in numbers:
        tell(f"Type a number from 1 to {len(choices)}.")
    return numbers.index(answer)


def _amount(
    what: str, parse: Callable[[str], int], show: Callable[[int], str], *, first: int, least: int, bound: Bound | None
) -> str:
    tell()
    ask = partial(typer.prompt, what + (f" (at most {show(bound.most)}: {bound.why})" if bound else ""), err=True)
    while True:
        try:
            amount = parse(ask(default=show(min(first, bound.most) if bound else first)).strip())
        except QuantityError as error:
            tell(f"{error}.")
            continue
        if least <= amount <= (bound.most if bound else amount):
            return show(amount)
        tell(f"Ask for at least {show(least)}" + (f", and at most {show(bound.most)}." if bound else "."))

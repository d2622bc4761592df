"""Projects that lend to each other."""

import itertools

from devtools.waiting import wait_for
from gpufence.api import names

_numbers = itertools.count(100_000)
PREEMPTIBLE = {names.PREEMPTIBLE_ANNOTATION: "true"}


def member(gpus, pool="research", **lending):
    """A project's spec. Its loans can be taken back at once."""
    return {"quota": {"gpus": gpus}, "whenFull": "Wait", "lending": {"pool": pool, "minRuntime": "0s"} | lending}


def new_pool(new_team, *quotas, **lending):
    name = f"pool-{next(_numbers)}"
    return [new_team(**member(gpus, name, **lending)) for gpus in quotas]


def wait_for_loans(lender, gpus):
    wait_for(lambda: lender.status().get("lent", {}).get("gpus", 0) == gpus, f"{gpus} GPUs to be lent")

"""A synthetic week of bursty teams, a minute at a time, through the pure functions. No cluster is involved."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import quantiles

from devtools.bench.rig import Row
from devtools.pool import Pool
from gpufence.kube.objects import Json
from gpufence.quota.dimensions import GPUS
from gpufence.quota.headroom import excesses, headroom
from gpufence.quota.ledger import in_use
from gpufence.quota.usage import Usage

SEED = 1
TEAMS = ("a", "b", "c", "d")
QUOTA = 16
WEEK_MINUTES = 7 * 24 * 60
RETRY_MINUTES = 30
CHECKPOINT_MINUTES = 30
_POLICIES: dict[str, Json] = {
    "`Refuse`": {},
    "`Wait`": {"whenFull": "Wait"},
    "`Wait`, with lending": {"whenFull": "Wait", "lending": {"pool": "all"}},
}


@dataclass(kw_only=True)
class _Job:
    name: str
    team: str
    user: str
    gpus: int
    preemptible: bool
    arrives: int
    minutes: int
    done: int = 0
    waited: int = 0
    evictions: int = 0

    @property
    def pod(self) -> str:
        return f"{self.name}-{self.evictions}"


def measure() -> Iterator[Row]:
    for policy, spec in _POLICIES.items():
        week = _Week(spec)
        week.play()
        p95 = quantiles((job.waited for job in week.jobs), n=20)[-1] / 60
        result = f"{week.used / (WEEK_MINUTES * QUOTA * len(TEAMS)):.0%} of the quota in use; p95 wait {p95:.1f} h"
        if evictions := sum(job.evictions for job in week.jobs):
            result += f"; {evictions} evictions of {len(week.jobs)} jobs, which lost {week.lost / week.used:.1%} of it"
        yield Row(f"A synthetic week under {policy}", result)


def _jobs() -> Iterator[_Job]:
    """Each team has a burst a day on average. Together they ask for about three quarters of the quotas."""
    dice = random.Random(SEED)
    for team in TEAMS:
        for burst in range(7):
            begins, user = dice.randrange(WEEK_MINUTES), dice.choice("uvw")
            for number in range(dice.randint(20, 80)):
                yield _Job(
                    name=f"{team}-{burst}-{number}",
                    team=team,
                    user=user,
                    gpus=dice.choice((1, 1, 1, 2, 2, 4, 8)),
                    preemptible=dice.random() < 2 / 3,
                    arrives=begins + dice.randrange(120),
                    minutes=1 + int(dice.lognormvariate(4.5, 0.8)),
                )


class _Week:
    def __init__(self, spec: Json) -> None:
        self._pool = Pool({team: {"quota": {"gpus": QUOTA}, **spec} for team in TEAMS})
        self.jobs = list(_jobs())
        self.used = self.lost = 0
        """In GPU-minutes, within the week."""

    def play(self) -> None:
        """It goes on past the week until every job has ended, so that no wait is cut short."""
        minute, left = 0, self.jobs
        while left:
            self._pool.now = 60.0 * minute + 1
            here = [job for job in left if job.arrives <= minute]
            self._pool.serve()
            for job in here:
                if job.pod not in self._pool.pods:
                    self._submit(job, minute)
            self._reclaim(here, minute)
            for job in here:
                self._work(job, minute)
            minute, left = minute + 1, [job for job in left if job.done < job.minutes]

    def _submit(self, job: _Job, minute: int) -> None:
        project = self._pool.projects[job.team]
        if not project.waits:
            rooms = headroom(project, job.user, in_use(self._pool.ledgers[job.team], project, job.user))
            if (minute - job.arrives) % RETRY_MINUTES or excesses(rooms, Usage({GPUS: job.gpus})):
                return
        self._pool.add(job.pod, job.team, job.gpus, user=job.user, preemptible=job.preemptible)
        self._pool.serve()

    def _reclaim(self, jobs: list[_Job], minute: int) -> None:
        for team in TEAMS:
            self._pool.preempt(team)
        for job in jobs:
            if (pod := self._pool.pods.get(job.pod)) and pod.is_leaving:
                self._pool.put(job.pod, None)
                lost = job.done % CHECKPOINT_MINUTES
                job.done, job.evictions = job.done - lost, job.evictions + 1
                self.lost += lost * job.gpus if minute < WEEK_MINUTES else 0
                self._submit(job, minute)

    def _work(self, job: _Job, minute: int) -> None:
        pod = self._pool.pods.get(job.pod)
        if pod is None or pod.is_waiting:
            job.waited += 1
            return
        job.done += 1
        self.used += job.gpus if minute < WEEK_MINUTES else 0
        if job.done == job.minutes:
            self._pool.put(job.pod, None)

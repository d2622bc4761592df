"""What loans and preemption promise, for any pools, arrivals and ends."""

import itertools
from collections import Counter

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from devtools.pool import Pool
from gpufence.quota.consumers import Gang
from gpufence.quota.dimensions import GPUS
from tests.pools import member

MIN_RUNTIME = 10
LIMIT = st.none() | st.integers(0, 4)
PROJECT = st.fixed_dictionaries({"gpus": st.integers(1, 5), "lend": LIMIT, "borrow": LIMIT, "per_user": LIMIT})
JOB = st.fixed_dictionaries(
    {
        "project": st.sampled_from("aabc"),
        "gpus": st.sampled_from([1, 1, 1, 2, 3]),
        "size": st.sampled_from([1, 1, 1, 2, 3]),
        "user": st.sampled_from("uv"),
        "priority": st.integers(0, 2),
        "preemptible": st.sampled_from([True, True, False]),
    }
)
STEP = JOB | JOB.map(dict) | st.integers(0, 20) | st.sampled_from([1.0, 20.0])
"""A job that arrives, the number of one that finishes, or seconds that pass."""


def gpus(pods):
    return sum(pod.shape.basis.stated[GPUS] for pod in pods)


def payer(pod):
    return pod.shape.lender or pod.namespace


class Run:
    """Evicted pods are replaced at once, as by a Job, and end one at a time."""

    def __init__(self, projects):
        self.limits, self.numbers, self.jobs, self.evictions = projects, itertools.count(), [], 0
        self.pool = Pool({name: self.spec(**each) for name, each in projects.items()})

    def spec(self, gpus, lend, borrow, per_user):
        loans = {key: {"gpus": most} for key, most in (("lend", lend), ("borrow", borrow)) if most is not None}
        more = {"perUser": {"gpus": per_user or 0}, "queue": {"overtakeFor": "999h"}}
        return member(gpus, minRuntime=f"{MIN_RUNTIME}s", **loans) | more

    def running(self):
        return [pod for pod in self.pool.pods.values() if pod.is_charged]

    def step(self, step):
        if type(step) is dict:
            self.jobs.append(job := step | {"name": f"job{next(self.numbers)}"})
            for _ in range(job["size"]):
                self.add_pod(job)
        elif type(step) is float:
            self.pool.now += step
        elif self.jobs:
            for pod in self.pods_of(self.jobs.pop(step % len(self.jobs))):
                self.pool.put(pod.name, None)
        self.settle()
        if leaving := next((pod for pod in self.running() if pod.is_leaving), None):
            self.pool.put(leaving.name, None)
            self.settle()

    def add_pod(self, job):
        fields = {key: job[key] for key in ("project", "gpus", "user", "priority", "preemptible")}
        gang = Gang(job["name"], job["size"]) if job["size"] > 1 else None
        self.pool.add(f"{job['name']}-{next(self.numbers)}", gang=gang, **fields)

    def pods_of(self, job):
        return [pod for name, pod in self.pool.pods.items() if name.startswith(job["name"] + "-")]

    def settle(self):
        for name in self.limits:
            self.pool.serve()
            self.check_limits()
            before = [pod for pod in self.running() if payer(pod) == name and not pod.is_leaving]
            free = self.limits[name]["gpus"] - gpus(before)
            for number, preemption in enumerate(self.pool.preempt(name).wanted):
                self.check_victims(preemption, name)
                # Later ones also count on room that others in the line will take.
                if not number and not self.limits[name]["per_user"]:
                    self.check_none_could_be_spared(preemption, name, free)
                for pod in (pod for victim in preemption.victims for pod in victim.pods):
                    self.evictions += 1
                    self.add_pod(next(job for job in self.jobs if pod.name.startswith(job["name"] + "-")))
            self.check_gangs()

    def check_limits(self):
        running = self.running()
        assert gpus(running) <= sum(each["gpus"] for each in self.limits.values())
        for name, limits in self.limits.items():
            own = [pod for pod in running if pod.namespace == name]
            assert gpus(pod for pod in running if payer(pod) == name) <= limits["gpus"]
            assert limits["lend"] is None or gpus(p for p in running if p.shape.lender == name) <= limits["lend"]
            assert limits["borrow"] is None or gpus(pod for pod in own if pod.shape.lender) <= limits["borrow"]
            assert max(gpus(pod for pod in own if pod.shape.user == u) for u in "uv") <= (limits["per_user"] or 99)
        assert all(pod.shape.is_preemptible for pod in running if pod.shape.lender)

    def check_victims(self, preemption, project):
        assert preemption.preemptor.namespace == project
        for pod in (pod for victim in preemption.victims for pod in victim.pods):
            assert (pod.shape.is_preemptible, payer(pod)) == (True, project)
            assert self.pool.now - pod.released_at >= MIN_RUNTIME - 1e-3
            assert pod.shape.lender or pod.shape.priority < preemption.preemptor.shape.priority

    def check_none_could_be_spared(self, preemption, project, free):
        first = preemption.preemptor
        needed = gpus([first]) * (first.membership.gang.size if first.membership else 1)
        sizes = [gpus(victim.pods) for victim in preemption.victims]
        assert free + sum(sizes) >= needed
        others = [pod for pod in self.pool.pods.values() if pod.is_waiting and pod.namespace == project]
        if not any(gpus([pod]) <= free for pod in others if pod.name.split("-")[0] != first.name.split("-")[0]):
            assert free + sum(sizes) - min(sizes) < needed

    def check_gangs(self):
        for job in self.jobs:
            staying = [pod for pod in self.pods_of(job) if pod.is_charged and not pod.is_leaving]
            assert len(staying) in (0, job["size"])
            assert len(set(map(payer, staying))) <= 1

    def come_to_rest(self):
        """With no more arrivals and no job finishing."""
        for _ in range(60):
            before = dict(self.pool.pods)
            self.step(2.0 * MIN_RUNTIME)
            if self.pool.pods == before:
                return
        raise AssertionError("pods evict each other for ever")

    def check_every_pod_that_fits_its_own_quota_is_in(self):
        for job in self.jobs:
            limits, needed = self.limits[job["project"]], job["gpus"] * job["size"]
            own = [pod for pod in self.running() if pod.namespace == job["project"]]
            fits_its_user = gpus(p for p in own if p.shape.user == job["user"]) + needed <= (limits["per_user"] or 99)
            if fits_its_user and gpus(pod for pod in own if not pod.shape.lender) + needed <= limits["gpus"]:
                assert all(pod.is_charged for pod in self.pods_of(job))


def test_the_promises_of_loans_and_preemption_hold():
    seen = Counter()

    @settings(max_examples=250, phases=[Phase.generate])
    @given(st.fixed_dictionaries(dict.fromkeys("abc", PROJECT)), st.lists(STEP, min_size=15, max_size=40))
    def check(projects, steps):
        run = Run(projects)
        for step in steps:
            run.step(step)
            seen["loans"] += any(pod.shape.lender for pod in run.running())
        run.come_to_rest()
        run.check_every_pod_that_fits_its_own_quota_is_in()
        seen["evictions"] += run.evictions

    check()
    assert min(seen["loans"], seen["evictions"]) > 50

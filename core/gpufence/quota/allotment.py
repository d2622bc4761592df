"""Who gets a project's quota, and who must give it up: the one place where grants, loans and victims are chosen. Pure.

The project's own line comes first. Then its pods that run on loans move home. What is still idle is lent to its pool.
Pods that are left waiting may preempt.
"""

from collections.abc import Container, Iterable
from dataclasses import replace
from typing import NamedTuple

from gpufence.quota.consumer_index import ConsumerIndex
from gpufence.quota.consumers import Consumer
from gpufence.quota.ledger import Ledger
from gpufence.quota.lending import Borrower, has_idle_quota, move_home, new_loans
from gpufence.quota.line import NOTHING_FREED, Line
from gpufence.quota.policy import Project
from gpufence.quota.preemption import Preemptions, Preemptor, freed_by, is_giving_back
from gpufence.quota.usage import NOTHING
from gpufence.settings import Settings


class Member(NamedTuple):
    """A project, with a ledger."""

    project: Project
    ledger: Ledger


class Moment(NamedTuple):
    """The cluster, as the Lease holder sees it now."""

    consumers: ConsumerIndex
    settings: Settings
    projects: Container[str]
    now: float

    def is_audit(self, project: Project) -> bool:
        return self.settings.mode_of(project.spec.mode) == "Audit"

    def charged_to(self, member: Member) -> list[Consumer]:
        """Only the pods that are preemptible or on their way out."""
        project, ledger = member
        return list(self.consumers.preemptible.charged_to(project.name, ledger.namespaces, lenders=self.projects))


def allot(member: Member, borrowers: Iterable[Member], moment: Moment) -> Ledger:
    """Return a counted ledger with its new grants and loans. `borrowers` is read only if there is idle quota."""
    project, ledger = member
    consumers = moment.consumers
    has_line = not consumers.waiting.namespaces.isdisjoint(ledger.namespaces)
    if not has_line and not project.pool and not consumers.preemptible.has_loans_in(ledger.namespaces):
        return ledger
    line = _served_line(member, moment)
    if consumers.preemptible.has_loans_in(ledger.namespaces):
        move_home(project, ledger, line, consumers, lenders=moment.projects)
    loans, offered = [], frozenset[str]()
    if not moment.is_audit(project) and has_idle_quota(project, line):
        pool = list(borrowers)
        loans = new_loans(project, ledger, line, (Borrower(*each, _served_line(each, moment)) for each in pool))
        with_per_user = {namespace for each in pool if each.project.user_quota for namespace in each.ledger.namespaces}
        offered = frozenset(loan.uid for loan in loans if loan.namespace in with_per_user)
    served = line.result(max_pods=moment.settings.max_waiting_pods)
    return replace(served, loans=(*ledger.loans, *loans), offered=offered)


def preempt(
    member: Member, moment: Moment, *, protected: Container[str] = (), granted: Container[str] = ()
) -> Preemptions:
    """For a ledger that allot has returned. Preemptor says what the other two are."""
    project, ledger = member
    # A choice of a later release reads as Refuse, but may be a way to wait.
    recalls = ledger.lent != NOTHING and "spec.whenFull" not in project.ignored_fields
    needs_room = ledger.line.pods if project.waits else recalls
    if not needs_room or moment.is_audit(project):
        return Preemptions()
    charged = moment.charged_to(member)
    return Preemptor(
        project, ledger, moment.consumers, charged, protected=protected, granted=granted, now=moment.now
    ).choose()


def _served_line(member: Member, moment: Moment) -> Line:
    project, ledger = member
    charged = moment.charged_to(member) if moment.consumers.preemptible.preempted else []
    leaving = NOTHING_FREED
    if any(pod.preempted_at is not None for pod in charged):
        giving_back = (pod for pod in charged if is_giving_back(pod, project))
        leaving = freed_by(giving_back, project, ledger, moment.consumers.claims)
    line = Line(ledger, project, moment.consumers, now=moment.now)
    line.serve(audit=moment.is_audit(project), leaving=leaving)
    return line

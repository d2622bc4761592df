"""Loans: lending a project's idle quota to its pool, and bringing its own borrowers home.

A loan is a grant in the lender's ledger, and afterwards a label on the pod, so no write spans two objects.
Moving home is the reverse: a grant in the pod's own ledger, which stands until the label is seen gone. A pod may be
counted in both for a moment, and never in neither.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from functools import cache, partial

from gpufence.quota.charges import ChargeBasis
from gpufence.quota.consumer_index import ConsumerIndex
from gpufence.quota.consumers import Consumer
from gpufence.quota.dimensions import GPUS, MEMORY, THREADS
from gpufence.quota.lanes import Lane
from gpufence.quota.ledger import Ledger, Reservation
from gpufence.quota.line import MAX_OPEN_GRANTS, Line
from gpufence.quota.models import GpuModel
from gpufence.quota.policy import Project
from gpufence.quota.preemptible_index import is_borrowed
from gpufence.quota.units import units_of
from gpufence.quota.usage import NOTHING, Usage, total

# Below any PriorityClass, so that no room which is set aside for the project's own pods is lent.
_LAST = -(2**32)
_ONE_GPU = Usage({GPUS: 1})


class Borrower:
    """A project of the pool, whose own line has been served."""

    def __init__(self, project: Project, ledger: Ledger, line: Line) -> None:
        self.project = project
        self._line = line
        self._borrowed = total(ledger.borrowed.values())
        self._lanes = line.still_waiting(for_a_loan=True)

    @property
    def turn(self) -> tuple[float, str]:
        """The lowest is next, which shares idle quota in proportion to the borrowers' own."""
        return (self._borrowed[GPUS] + 1) / self.project.quota[GPUS], self.project.name

    def candidates(self) -> Iterator[Lane]:
        """Yield the lanes that the project's own limits allow to borrow. Each call goes on where the last stopped."""
        for lane in self._lanes:
            if (
                lane.may_borrow
                and self._line.obstacle(lane) is not None
                and self._line.fits_its_users(lane)
                and self._borrowed.plus(lane.charge).is_within(self.project.most_borrowed)
            ):
                yield lane

    def models_for(self, lane: Lane, lender: Project) -> Sequence[GpuModel | None]:
        if not lender.models and not self.project.models:
            return (None,)
        return self._line.models.on_loan(lane.pods if lane.gang else lane.head, lender, beside=lane.beside)

    def take(self, lane: Lane) -> None:
        self._borrowed = self._borrowed.plus(lane.charge)
        self._line.note_loan(lane)


def has_idle_quota(lender: Project, line: Line) -> bool:
    """A project lends nothing while any pod of its own waits for room."""
    return bool(lender.pool) and line.has_room_for(_ONE_GPU, priority=_LAST) and not _any_waits_for_room(line)


def _any_waits_for_room(line: Line) -> bool:
    return any(lane.pods and line.fits_its_users(lane) for lane in line.still_waiting())


def new_loans(lender: Project, ledger: Ledger, line: Line, borrowers: Iterable[Borrower]) -> list[Reservation]:
    loans, lent, waiting = list[Reservation](), ledger.all_lent, list(borrowers)
    while waiting and len(ledger.loans) + len(loans) < MAX_OPEN_GRANTS:
        borrower = min(waiting, key=lambda each: each.turn)
        for lane in borrower.candidates():
            if grants := _loan_for(lane, borrower, lender, line, lent):
                charge = total(grant.charge for grant in grants)
                loans, lent = loans + grants, lent.plus(charge)
                line.keep(charge)
                borrower.take(lane)
                break
        else:
            waiting.remove(borrower)
    return loans


def _loan_for(lane: Lane, borrower: Borrower, lender: Project, line: Line, lent: Usage) -> list[Reservation]:
    """Return a grant for each pod of a lane's head, or none."""
    if not all(can_count(lender, pod.shape.basis, home=borrower.project) for pod in lane.head):
        return []
    for model in borrower.models_for(lane, lender):
        grants = [
            Reservation(pod.uid, pod.namespace, pod.name, pod.shape.basis.pinned_to(model).charge(lender), pin=model)
            for pod in lane.head
        ]
        charge = total(grant.charge for grant in grants)
        if lent.plus(charge).is_within(lender.most_lent) and line.has_room_for(charge, priority=_LAST):
            return grants
    return []


def can_count(lender: Project, basis: ChargeBasis, *, home: Project) -> bool:
    """A pod was capped and placed by its own project's rules. Those may let it take any memory, or let a share land
    on a whole GPU, where the lender limits that."""
    if basis.gpus_without_memory and any(each.on_any_model == MEMORY for each in (*lender.quota, *lender.most_lent)):
        return False
    if not basis.shares or not lender.limits_whole_gpus or home.limits_whole_gpus:
        return True
    is_capped = bool(basis.stated[MEMORY] or basis.stated[THREADS])
    return is_capped and home.spec.capped_pods_run_on != "Any"


def _is_on_a_model_of(project: Project, pod: Consumer) -> bool:
    """By its labels: the lender may have another model of the same name."""
    model = pod.shape.basis.model_in(project)
    return model is not None and model.selector <= pod.shape.basis.node_labels


def move_home(
    project: Project, ledger: Ledger, line: Line, consumers: ConsumerIndex, *, lenders: Container[str]
) -> None:
    """Grant a project's own quota to those of its pods that run on loans, the first to be evicted first."""
    granted, pods = ledger.granted, consumers.preemptible.admitted_in(ledger.namespaces)
    is_wanted = cache(partial(_any_waits_for_room, line))
    on_loan = (pod for pod in pods if pod.shape.lender and not pod.is_leaving and pod.uid not in granted)
    for unit in sorted(units_of(on_loan), key=lambda unit: -unit.since):
        # A pod whose lender is gone is in the sum already. It stays a loan while it keeps the project over its quota.
        is_counted = [not is_borrowed(pod.shape, home=project.name, lenders=lenders) for pod in unit.pods]
        if any(is_counted) and not ledger.used.plus(ledger.all_lent).is_within(project.quota):
            continue
        grants = [
            Reservation(
                pod.uid,
                pod.namespace,
                pod.name,
                NOTHING if counted else pod.shape.basis.charge(project),
                pin=pod.shape.basis.model_in(project),
            )
            for pod, counted in zip(unit.pods, is_counted, strict=True)
        ]
        if project.models and not all(_is_on_a_model_of(project, pod) for pod in unit.pods):
            # It is on a model that only its lender has.
            continue
        grants = [consumers.with_namesake(grant, project) for grant in grants]
        needed, joined = total(grant.charge for grant in grants), total(grant.overlap for grant in grants)
        # What others pay for already needs no room. But when they end, it is due to any pod that waits here.
        if joined != NOTHING and not is_wanted():
            needed = total(grant.charge.beyond(grant.overlap) for grant in grants)
        if line.may_grant_more and line.has_room_for(needed, priority=_LAST):
            for grant in grants:
                line.reserve(grant)

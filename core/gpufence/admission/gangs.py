"""Warnings about gangs that can never form or fit. Their pods would wait for good, and nothing would fail."""

from collections.abc import Iterator, Sequence

from gpufence.admission.loans import could_borrow, only_on_a_loan
from gpufence.admission.sentences import describe_whole_quota, quota_owner
from gpufence.api import names
from gpufence.kube.objects import Pod, annotations_of
from gpufence.quota.headroom import InUse, excesses_of_each, headroom
from gpufence.quota.policy import Project
from gpufence.requests.gangs import gang_size_of
from gpufence.requests.grants import Grant
from gpufence.text import counted


def pod_warnings(
    pod: Pod, grant: Grant, project: Project, user: str | None, lenders: Sequence[Project] | None
) -> Iterator[str]:
    annotations, size = annotations_of(pod), gang_size_of(pod)
    if names.GANG_SIZE_ANNOTATION not in annotations:
        if names.GANG_ANNOTATION in annotations:
            yield f"annotation {names.GANG_ANNOTATION} has no effect without {names.GANG_SIZE_ANNOTATION}."
    elif not project.waits:
        yield f"annotation {names.GANG_SIZE_ANNOTATION} has no effect: the project does not have whenFull: Wait."
    elif pod["spec"].get("nodeName"):
        yield "a pod with a nodeName cannot wait, so it does not wait for its gang either."
    elif found := excesses_of_each(headroom(project, user, InUse()), (each.times(size) for each in grant.charges)):
        if not found[0].room.user and could_borrow(pod, grant, grant.charge.times(size), project, lenders):
            yield only_on_a_loan(found)
            return
        yield (
            f"a gang of {size} such pods can never fit the GPU quota of {quota_owner(project.name, found)}: "
            f"{describe_whole_quota(found)}. It will wait until the quota is raised."
        )


def never_forms(size: int, pods: int, cure: str) -> str:
    return f"a gang of {size} can never form, since this makes only {counted(pods, 'GPU pod')} at a time. {cure}"

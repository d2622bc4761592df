"""Whether a pod has agreed to be evicted, and whose quota it runs on."""

from gpufence.api import names
from gpufence.kube.objects import Pod, annotations_of, gates_of, labels_of


def is_preemptible(pod: Pod) -> bool:
    return annotations_of(pod).get(names.PREEMPTIBLE_ANNOTATION) == "true"


def lender_of(pod: Pod) -> str:
    """Empty for a pod on its own project's quota. Only a pod that has been released, and can be evicted, has a loan."""
    has_loan = is_preemptible(pod) and names.QUOTA_GATE not in gates_of(pod)
    return labels_of(pod).get(names.LENDER_LABEL, "") if has_loan else ""

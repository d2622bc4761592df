"""Objects that arrive before their policy does, as in a restore. To refuse one would lose it, and its pods are
judged anyway."""

from gpufence.admission.sentences import describe
from gpufence.admission.verdict import Verdict
from gpufence.kube.objects import Body, labels_of
from gpufence.refusals import NoProject

_VELERO_LABEL = "velero.io/restore-name"


def lenient_verdict(template: Body, verdict: Verdict) -> Verdict:
    """For a workload or a claim template."""
    is_restored = _VELERO_LABEL in labels_of(template)
    excused = [each for each in verdict.refusals if is_restored or isinstance(each, NoProject)]
    warnings = (f"its pods will be refused for now: {describe(each)}" for each in excused)
    return Verdict(tuple(each for each in verdict.refusals if each not in excused), (*warnings, *verdict.warnings))

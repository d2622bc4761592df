"""The checks that need the webhook's answer."""

import time

from gpufence.kube.client import Api
from gpufence.kube.errors import ApiError
from gpufence.quantities import format_duration
from gpufence.settings import Settings
from gpufence_cli.cluster import may_create_pods
from gpufence_cli.cluster_state import ask_webhook
from gpufence_cli.doctor.checks import Outcome

_ANSWERS = "The webhook's answer to a dry run"
_CERTIFICATES = "Certificate expiry"
_MONTH_SECONDS = 30 * 86400


async def check_webhook(api: Api, settings: Settings) -> list[Outcome]:
    namespace = "default" if api.namespace in settings.exempt else api.namespace
    fix = f"See its pods in namespace {settings.namespace}. `helm upgrade` restores deleted webhook configurations."
    view, problem = None, "nothing answered: admission is switched off, or in Audit and down"
    try:
        view = await ask_webhook(api, namespace)
    except ApiError as error:
        problem = str(error)
    if view is not None:
        answers = Outcome(_ANSWERS, "ok", [])
    elif not await may_create_pods(api, namespace):
        answers = Outcome(
            _ANSWERS, "skipped", [f"you may not create pods in namespace {namespace}"], "Choose another with -n."
        )
    else:
        answers = Outcome(_ANSWERS, "failed", [problem], fix)

    told = {"the CA": view.ca_expires_at, "the serving certificate": view.certificate_expires_at} if view else {}
    return [answers, _certificates({name: at for name, at in told.items() if at})]


def _certificates(expiries: dict[str, float]) -> Outcome:
    left = {name: at - time.time() for name, at in expiries.items() if at - time.time() < _MONTH_SECONDS}
    if not expiries:
        return Outcome(_CERTIFICATES, "skipped", ["only the webhook can tell"], "See the check above.")
    if not left:
        return Outcome(_CERTIFICATES, "ok", [])
    details = [
        f"{name} expires in {format_duration(each)}" if each > 0 else f"{name} has expired"
        for name, each in left.items()
    ]
    fix = "Renew it. With tls.mode=helm, delete the release's -tls Secret and run `helm upgrade`."
    return Outcome(_CERTIFICATES, "failed" if min(left.values()) <= 0 else "warning", details, fix)

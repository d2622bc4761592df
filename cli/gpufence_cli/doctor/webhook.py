"""The checks that need the webhook's answer."""

import base64
import time
from collections.abc import Iterator

from cryptography import x509

from gpufence import names
from gpufence.kube.client import Api
from gpufence.kube.errors import ApiError
from gpufence.quantities import format_duration
from gpufence.settings import Settings
from gpufence_cli.cluster import if_allowed
from gpufence_cli.doctor.checks import Outcome
from gpufence_cli.world import ask_webhook

_ANSWERS = "The webhook's answer to a dry run"
_CERTIFICATES = "Certificate expiry"
_MONTH_SECONDS = 30 * 86400


async def check_webhook(api: Api, settings: Settings) -> list[Outcome]:
    namespace = "default" if api.namespace in settings.exempt else api.namespace
    configuration = await if_allowed(api.find(names.WEBHOOKS_PATH)) or {}
    fix = f"See its pods in namespace {settings.namespace}. `helm upgrade` restores deleted webhook configurations."
    standing, problem = None, "nothing answered: admission is switched off, or in Audit and down"
    try:
        standing = await ask_webhook(api, namespace)
    except ApiError as error:
        problem = str(error)
    if standing is not None:
        answers = Outcome(_ANSWERS, "ok", [])
    elif not await _may_create_pods(api, namespace):
        answers = Outcome(
            _ANSWERS, "skipped", [f"you may not create pods in namespace {namespace}"], "Choose another with -n."
        )
    else:
        answers = Outcome(_ANSWERS, "failed", [problem], fix)

    expiries = dict(_authorities(configuration.get("webhooks", ())[:1]))
    if standing is not None and standing.certificate_expires_at:
        expiries["the serving certificate"] = standing.certificate_expires_at
    return [answers, _certificates(expiries)]


async def _may_create_pods(api: Api, namespace: str) -> bool:
    asked = {"spec": {"resourceAttributes": {"namespace": namespace, "verb": "create", "resource": "pods"}}}
    review = await api.request("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", asked)
    return bool(review["status"]["allowed"])


def _authorities(webhooks: list[names.Json]) -> Iterator[tuple[str, float]]:
    for webhook in webhooks:
        if bundle := webhook["clientConfig"].get("caBundle"):
            try:
                certificates = x509.load_pem_x509_certificates(base64.b64decode(bundle))
            except ValueError:
                continue  # The dry run has failed, with the API server's own words for it.
            yield "the CA", max(each.not_valid_after_utc.timestamp() for each in certificates)


def _certificates(expiries: dict[str, float]) -> Outcome:
    left = {name: at - time.time() for name, at in expiries.items() if at - time.time() < _MONTH_SECONDS}
    if not expiries:
        return Outcome(_CERTIFICATES, "skipped", ["none could be read"])
    if not left:
        return Outcome(_CERTIFICATES, "ok", [])
    details = [
        f"{name} expires in {format_duration(each)}" if each > 0 else f"{name} has expired"
        for name, each in left.items()
    ]
    fix = "Renew it. With tls.mode=helm, delete the release's -tls Secret and run `helm upgrade`."
    return Outcome(_CERTIFICATES, "failed" if min(left.values()) <= 0 else "warning", details, fix)

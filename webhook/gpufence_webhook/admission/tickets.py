"""Proof that a review by an exposed path comes from the API server.

Mutation is called on a path that no error quotes, and signs a ticket with it, which validation finds in an annotation.
Readers of the stored object see the ticket too. So it covers all that the API server says of the caller, which includes
the ID of their token or certificate, and is stored nowhere.

An author can make mutation fail, and must not get past that with an old ticket. So the chart has a webhook before it
that removes the ticket's label, and one after it that refuses an object without the label.

metadata.selfLink would hide a ticket, but some releases of Kubernetes clear it between mutation and validation.
"""

import hmac
from collections.abc import Iterator, Mapping, Sequence

import orjson

from gpufence.admission.patch import map_operations
from gpufence.api import names
from gpufence.kube.objects import Json, annotations_of, labels_of
from gpufence_webhook.admission.reviews import Answer, Review
from gpufence_webhook.admission.secret_paths import SecretPaths

_KINDS = ("Pod", "ResourceClaim", "ResourceClaimTemplate")


def with_ticket(answer: Answer, review: Review, *, path: str) -> Answer:
    """Add the ticket to mutation's answer, if the object is one whose validation fails closed."""
    if review.kind not in _KINDS or review.operation != "CREATE" or not (answer.is_allowed and answer.needs_ticket):
        return answer
    label = _after(answer.patch, "/metadata/labels", labels_of(review.body), {names.TICKET_LABEL: "true"})
    ticket = {names.TICKET_ANNOTATION: _ticket(review, path)}
    annotation = _after(answer.patch, "/metadata/annotations", annotations_of(review.body), ticket)
    return answer._replace(patch=[*answer.patch, *label, *annotation])


async def has_ticket(review: Review, paths: SecretPaths) -> bool:
    shown = annotations_of(review.body).get(names.TICKET_ANNOTATION)
    if not isinstance(shown, str) or not shown.isascii():
        return False
    return await paths.any_secret("mutate", lambda path: hmac.compare_digest(shown, _ticket(review, path)))


def _after(patch: Sequence[Json], path: str, sent: Mapping[str, str], wanted: Mapping[str, str]) -> Iterator[Json]:
    """The patch so far may have made the map."""
    made = [each["value"] for each in patch if each["path"] == path]
    return map_operations(path, made[-1] if made else sent, wanted)


def _ticket(review: Review, path: str) -> str:
    request = (review.group, review.kind, review.subresource, review.operation, review.dry_run)
    subject = (request, review.namespace, review.user_info)
    return hmac.digest(path.encode(), orjson.dumps(subject, option=orjson.OPT_SORT_KEYS), "sha256")[:16].hex()

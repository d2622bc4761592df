"""Proof that a review by an exposed path comes from the API server.

Mutation is called on a path that no error quotes, and signs a ticket with it. The ticket travels to validation in
metadata.selfLink. The API server clears that field before mutation and again before it stores an object, so no reader
ever sees a ticket. A dry run shows its author theirs, which is good for nothing but the same dry runs.
"""

import hmac

import orjson

from gpufence_webhook.admission.reviews import Answer, Review
from gpufence_webhook.admission.secret_paths import SecretPaths

_KINDS = ("Pod", "ResourceClaim", "ResourceClaimTemplate")


def with_ticket(answer: Answer, review: Review, *, path: str) -> Answer:
    """Add the ticket to mutation's answer, if the object is one whose validation fails closed."""
    if review.kind not in _KINDS or review.operation != "CREATE" or not answer.is_allowed:
        return answer
    ticket = {"op": "add", "path": "/metadata/selfLink", "value": _ticket(review, path)}
    return answer._replace(patch=[*answer.patch, ticket])


async def has_ticket(review: Review, paths: SecretPaths) -> bool:
    shown = (review.body.get("metadata") or {}).get("selfLink")
    if not isinstance(shown, str) or not shown.isascii():
        return False
    return await paths.any_secret("mutate", lambda path: hmac.compare_digest(shown, _ticket(review, path)))


def _ticket(review: Review, path: str) -> str:
    subject = (review.group, review.kind, review.operation, review.namespace, review.username, review.dry_run)
    return "gpufence-" + hmac.digest(path.encode(), orjson.dumps(subject), "sha256")[:16].hex()

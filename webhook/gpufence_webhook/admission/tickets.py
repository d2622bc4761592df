"""Proof that a review by an exposed path comes from the API server.

Mutation is called on a path that no error quotes, and signs a ticket with it, which validation finds in the object.
Whoever reads the stored object must not be able to use that ticket again. It takes the first of three forms that fits:

1. An annotation, if the caller's login has a credential ID. The ticket covers that ID, which is stored nowhere.
2. metadata.selfLink, where we know that the API server clears it only after validation.
3. An annotation with a nonce, which validation spends before the object is stored. This one costs a write.

An author can make mutation fail, and must not get past that with an old ticket. So the chart has a webhook before it
that removes the ticket's label, and one after it that refuses an object without the label.
"""

import asyncio
import hmac
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import orjson

from gpufence.admission.patch import annotation_operations, map_operations
from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.errors import ApiError
from gpufence.kube.objects import Json, annotations_of, labels_of
from gpufence_webhook.admission.own_events import create_own_event
from gpufence_webhook.admission.reviews import Answer, Review
from gpufence_webhook.admission.secret_paths import SecretPaths

_KINDS = ("Pod", "ResourceClaim", "ResourceClaimTemplate")
_TICKET = re.compile(r"([0-9a-f]{32})([0-9a-f]{24})?")
_TICKET_IN_JSON = re.compile(f'"(?:{re.escape(names.TICKET_ANNOTATION)}|selfLink)":"{_TICKET.pattern}"'.encode())
_CREDENTIAL_ID = "authentication.kubernetes.io/credential-id"
# Those whose source we have read. From 1.37 on, a server-side apply clears selfLink before validation.
_RELEASES_THAT_KEEP_SELF_LINK = re.compile(r"v1\.3[0-7]\.")
_VERSION_SECONDS = 600
_NEAR_ETCD_LIMIT_BYTES = 2**20
# Longer than the API server lets a create take, and shorter than it keeps an Event.
_NONCE_SECONDS = 120


class Ticket(NamedTuple):
    """As an object shows it."""

    signature: str
    nonce: str
    """Empty unless it must be spent."""


class Tickets:
    """Issues tickets in mutation, and redeems them in validation."""

    def __init__(self, api: Api, paths: SecretPaths, *, namespace: str) -> None:
        self._api = api
        self._paths = paths
        self._namespace = namespace
        self._version = ""

    async def follow_version(self) -> None:
        while True:
            with suppress(ApiError):
                self._version = (await self._api.get("/version"))["gitVersion"]
            await asyncio.sleep(_VERSION_SECONDS)

    def issue(self, answer: Answer, review: Review, *, path: str) -> Answer:
        """Add the ticket to mutation's answer."""
        if review.is_allocation and answer.is_allowed:
            # It is not stored, and only the chart's next webhook looks at it, to see that it has changed.
            changed = annotation_operations(review.body, {names.TICKET_ANNOTATION: secrets.token_hex(8)})
            return answer._replace(patch=list(changed))
        if not (is_ticketed(review) and answer.is_allowed and answer.needs_ticket):
            return answer
        patch, annotation = list(answer.patch), None
        can_be_stored = review.dry_run or _CREDENTIAL_ID in ((review.user_info or {}).get("extra") or {})
        if not can_be_stored and review.size > _NEAR_ETCD_LIMIT_BYTES and _is_plain_create(review.body):
            # If etcd refused it, the API server would do the same, and then validate it again without a good ticket.
            patch.append({"op": "remove", "path": "/metadata/managedFields"})
        if can_be_stored:
            annotation = _signature(review, path, nonce="")
        elif _RELEASES_THAT_KEEP_SELF_LINK.match(self._version) and _is_plain_create(review.body):
            patch.append({"op": "add", "path": "/metadata/selfLink", "value": _signature(review, path, nonce="")})
        else:
            nonce = f"{int(self._api.clock.now()):08x}{secrets.token_hex(8)}"
            annotation = _signature(review, path, nonce=nonce) + nonce
        for field, sent, wanted in (
            ("labels", labels_of(review.body), {names.TICKET_LABEL: "true"}),
            ("annotations", annotations_of(review.body), {names.TICKET_ANNOTATION: annotation}),
        ):
            patch += _after(answer.patch, f"/metadata/{field}", sent, wanted)
        return answer._replace(patch=patch)

    async def signed_ticket(self, review: Review) -> Ticket | None:
        """The review's ticket, if we gave it to this caller."""
        metadata = review.body.get("metadata") or {}
        shown = annotations_of(review.body).get(names.TICKET_ANNOTATION) or metadata.get("selfLink")
        if not isinstance(shown, str) or not (match := _TICKET.fullmatch(shown)):
            return None
        ticket = Ticket(*match.groups(""))
        return ticket if await self._is_signed(ticket, review) else None

    async def is_in(self, start: bytes, head: Review) -> bool:
        """Whether the first bytes of a review have a signed ticket. `head` is what they say."""
        match = _TICKET_IN_JSON.search(start)
        return match is not None and await self._is_signed(Ticket(*map(bytes.decode, match.groups(b""))), head)

    async def spend(self, ticket: Ticket, review: Review) -> bool:
        """Whether it was still good. An Event can be created only once, by whichever replica."""
        if not ticket.nonce:
            return True
        if self._api.clock.now() - int(ticket.nonce[:8], 16) > _NONCE_SECONDS:
            return False
        return await create_own_event(
            self._api,
            self._namespace,
            name=f"gpufence.ticket.{ticket.nonce}",
            reason="TicketSpent",
            message=f"A {review.kind} in {review.namespace} has come to validation. Its ticket cannot be used again.",
        )

    async def _is_signed(self, ticket: Ticket, review: Review) -> bool:
        def signed_it(path: str) -> bool:
            return hmac.compare_digest(ticket.signature, _signature(review, path, nonce=ticket.nonce))

        return await self._paths.any_secret("mutate", signed_it)


def is_ticketed(review: Review) -> bool:
    """Whether it is of an object whose validation fails closed."""
    return review.kind in _KINDS and review.operation == "CREATE"


def _is_plain_create(body: Json) -> bool:
    """And not a server-side apply, which a review tells only by this."""
    managers = (body.get("metadata") or {}).get("managedFields") or ()
    return {each.get("operation") for each in managers} == {"Update"}


def _after(
    patch: Sequence[Json], path: str, sent: Mapping[str, str], wanted: Mapping[str, str | None]
) -> Iterator[Json]:
    """The patch so far may have made the map."""
    made = [each["value"] for each in patch if each["path"] == path]
    return map_operations(path, made[-1] if made else sent, wanted)


def _signature(review: Review, path: str, *, nonce: str) -> str:
    request = (review.group, review.kind, review.subresource, review.operation, review.dry_run)
    subject = (request, review.namespace, review.user_info, nonce)
    return hmac.digest(path.encode(), orjson.dumps(subject, option=orjson.OPT_SORT_KEYS), "sha256")[:16].hex()

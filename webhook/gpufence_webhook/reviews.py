"""The AdmissionReview wire format."""

import base64
from collections.abc import Sequence
from typing import NamedTuple

import orjson

from gpufence.admission.verdict import Verdict
from gpufence.names import Json
from gpufence.text import printable

# The API server drops warnings beyond 4 KiB in all, and a pod can have any number of faults.
_MOST_MESSAGES = 10


class MalformedReviewError(ValueError):
    pass


class Review(NamedTuple):
    uid: str
    kind: str
    subresource: str
    operation: str
    namespace: str
    username: str
    dry_run: bool
    body: Json
    old_body: Json | None

    @property
    def object_name(self) -> str:
        metadata = self.body.get("metadata") or {}
        return str(metadata.get("name") or metadata.get("generateName") or "")


class Answer(NamedTuple):
    verdict: Verdict = Verdict()
    project: str = ""
    audit: bool = False
    patch: Sequence[Json] = ()
    unavailable: str = ""
    """Why there is no verdict yet. Clients retry by themselves."""
    reply: str = ""
    """The answer to a query. It goes as a refusal, which no later admission step can get in front of."""

    @property
    def result(self) -> str:
        if self.reply:
            return "replied"
        if self.unavailable:
            return "unavailable"
        if self.verdict.refusals:
            return "would_refuse" if self.audit else "refused"
        return "admitted"

    @property
    def message(self) -> str:
        return "\n".join(refusal.message for refusal in self.verdict.refusals[:_MOST_MESSAGES])


def parse_review(payload: bytes) -> Review:
    try:
        request = orjson.loads(payload)["request"]
        review = Review(
            uid=request["uid"],
            kind=request["kind"]["kind"],
            subresource=request.get("subResource") or "",
            operation=request["operation"],
            namespace=request.get("namespace") or "",
            username=(request.get("userInfo") or {}).get("username") or "",
            dry_run=bool(request.get("dryRun")),
            body=request["object"],
            old_body=request.get("oldObject"),
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise MalformedReviewError(f"not an AdmissionReview request: {type(error).__name__}: {error}") from error
    if not all(isinstance(text, str) for text in review[:6]) or not isinstance(review.body, dict):
        raise MalformedReviewError("not an AdmissionReview request: a field has the wrong type")
    return review


def encode_answer(review: Review, answer: Answer) -> bytes:
    response: Json = {"uid": review.uid, "allowed": answer.result in ("admitted", "would_refuse")}
    warnings = list(answer.verdict.warnings)
    match answer.result:
        case "unavailable":
            details = {"retryAfterSeconds": 1}
            response["status"] = {
                "code": 503,
                "reason": "ServiceUnavailable",
                "message": answer.unavailable,
                "details": details,
            }
        case "refused" | "replied":
            response["status"] = {"code": 403, "reason": "Forbidden", "message": answer.reply or answer.message}
        case "would_refuse":
            warnings[:0] = [f"Audit: Enforce would refuse this: {each.message}" for each in answer.verdict.refusals]
            response["auditAnnotations"] = {"would-refuse": printable(answer.message)}
    if warnings:
        response["warnings"] = [printable(warning) for warning in warnings[:_MOST_MESSAGES]]
    if answer.patch:
        response |= {"patchType": "JSONPatch", "patch": base64.b64encode(orjson.dumps(answer.patch)).decode()}
    return orjson.dumps({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})

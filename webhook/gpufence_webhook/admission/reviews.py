"""The AdmissionReview wire format."""

import base64
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple, cast

import orjson

from gpufence.admission.decision import Context
from gpufence.admission.sentences import describe, describe_in_audit
from gpufence.admission.verdict import Verdict
from gpufence.api import names
from gpufence.kube.objects import Json, Pod
from gpufence.kube.parsing import parse_json
from gpufence.refusals import MAX_MESSAGES
from gpufence.text import printable

_MAX_NAME_LENGTH = 253
_NAMESPACE = re.compile(r"[-a-z0-9]{0,63}")


class MalformedReviewError(ValueError):
    """A request that the API server cannot have sent."""


class Review(NamedTuple):
    """The API server's question about one object."""

    uid: str
    kind: str
    resource: str
    subresource: str
    operation: str
    namespace: str
    username: str
    group: str
    dry_run: bool
    body: Json
    old_body: Json | None
    user_info: Json | None
    size: int = 0
    """In bytes."""
    object_sizes: tuple[int, int] = (0, 0)
    """Roughly, of the object and of its old version."""
    by_released_path: bool = False
    """It came by a path of 0.1.0, whose replicas are therefore still there, or on their way back."""

    @property
    def pod(self) -> Pod:
        return cast(Pod, self.body)

    @property
    def is_custom_workload(self) -> bool:
        """Of the chart's customWorkloadGroups. Its kind may be called anything, Job and Pod too."""
        return "." in self.group and self.group not in (names.GROUP, "resource.k8s.io")

    @property
    def is_allocation(self) -> bool:
        """A write that gives a claim its devices, or one more pod."""
        return self.kind == "ResourceClaim" and self.subresource == "status"

    @property
    def conflicts(self) -> bool:
        """Whether it names another version than the old object's. The API server looks only after mutation."""
        sent, stored = (each["metadata"].get("resourceVersion") for each in (self.body, self.old_body or self.body))
        return bool(sent) and sent != stored

    @property
    def object_name(self) -> str:
        metadata = self.body.get("metadata") or {}
        return str(metadata.get("name") or metadata.get("generateName") or "")[:_MAX_NAME_LENGTH]


class Failure(NamedTuple):
    """Why there is no verdict."""

    result: Literal["unavailable", "error"]
    """Something that we depend on has failed, or we have."""
    message: str


class Answer(NamedTuple):
    """All that goes back to the API server, and into the log and metrics."""

    verdict: Verdict = Verdict()
    project: str = ""
    audit: bool = False
    patch: Sequence[Json] = ()
    failure: Failure | None = None
    fails_open: bool = False
    """Whether a failure lets the object through."""
    reply: str = ""
    """The answer to a query. It goes as a refusal, which no later admission step can get in front of."""
    needs_ticket: bool = True
    """False for a pod that turns out to have nothing to do with GPUs."""
    unless_vouched: str = ""
    """The key of the voucher that has the last word."""

    @property
    def result(self) -> str:
        if self.reply:
            return "replied"
        if self.failure:
            return "unchecked" if self.fails_open else self.failure.result
        if self.verdict.refusals:
            return "would_refuse" if self.audit else "refused"
        return "admitted"

    @property
    def is_allowed(self) -> bool:
        return self.result in ("admitted", "would_refuse", "unchecked")

    @property
    def message(self) -> str:
        return self.failure.message if self.failure else "\n".join(describe(each) for each in self.verdict.refusals)

    def with_warnings(self, more: Iterable[str]) -> "Answer":
        return self._replace(verdict=self.verdict._replace(warnings=(*self.verdict.warnings, *more)))


def answer_with(verdict: Verdict, context: Context) -> Answer:
    return Answer(verdict, context.project_name, audit=context.audit)


def parse_review(payload: bytes) -> Review:
    try:
        request = parse_json(payload)["request"]
        review = Review(
            uid=request["uid"],
            kind=request["kind"]["kind"],
            resource=(request.get("resource") or {}).get("resource") or "",
            subresource=request.get("subResource") or "",
            operation=request["operation"],
            namespace=request.get("namespace") or "",
            username=(request.get("userInfo") or {}).get("username") or "",
            group=request["kind"].get("group") or "",
            dry_run=bool(request.get("dryRun")),
            body=request["object"],
            old_body=request.get("oldObject"),
            user_info=request.get("userInfo"),
            size=len(payload),
            object_sizes=_object_sizes(payload),
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise MalformedReviewError(f"not an AdmissionReview request: {type(error).__name__}: {error}") from error
    if not all(isinstance(text, str) for text in review[:8]) or not isinstance(review.body, dict):
        raise MalformedReviewError("not an AdmissionReview request: a field has the wrong type")
    # It goes into the paths that we read.
    if not _NAMESPACE.fullmatch(review.namespace):
        raise MalformedReviewError("not an AdmissionReview request: no namespace can have that name")
    return review


def parse_head(start: bytes) -> Review | None:
    """What the first bytes of a large review say. The API server sends the user, and then the objects, last."""
    for field in (b',"object":', b',"userInfo":'):
        head, found, _ = start.partition(field)
        with suppress(MalformedReviewError):
            if found:
                return parse_review(head + b',"object":{}}}')
    return None


def _object_sizes(payload: bytes) -> tuple[int, int]:
    begins, ends = payload.find(b',"object":'), payload.rfind(b'},"oldObject":')
    return ends - begins, len(payload) - ends


def encode_answer(review: Review, answer: Answer) -> bytes:
    response: Json = {"uid": review.uid, "allowed": answer.is_allowed}
    warnings = list(answer.verdict.warnings)
    match answer.result:
        case "unavailable":
            done = "created" if review.operation == "CREATE" else "changed"
            response["status"] = {
                "code": 503,
                "reason": "ServiceUnavailable",
                "message": f"{answer.message} Nothing was {done}: try again.",
                "details": {"retryAfterSeconds": 1},
            }
        case "error":
            response["status"] = {"code": 500, "reason": "InternalError", "message": answer.message}
        case "unchecked":
            warnings.append(f"this was not checked against GPU limits: {answer.message}")
        case "refused" | "replied":
            response["status"] = {"code": 403, "reason": "Forbidden", "message": answer.reply or answer.message}
        case "would_refuse":
            warnings[:0] = map(describe_in_audit, answer.verdict.refusals)
            response["auditAnnotations"] = {"would-refuse": printable(answer.message)}
    if warnings:
        response["warnings"] = [printable(warning) for warning in warnings[:MAX_MESSAGES]]
    if answer.patch:
        response |= {"patchType": "JSONPatch", "patch": base64.b64encode(orjson.dumps(answer.patch)).decode()}
    return orjson.dumps({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})

"""Someone else's admission."""

from contextlib import contextmanager

from devtools.local.processes import free_port
from devtools.local.rest import path_of


@contextmanager
def refusing(rest, namespace, operation, resource, group="", **fields):
    """A validating webhook that fails closed, and never answers. It takes a moment to come into force, and to go."""
    webhook = {
        "name": "refuses.example.com",
        "clientConfig": {"url": f"https://127.0.0.1:{free_port()}"},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "rules": [{"apiGroups": [group], "apiVersions": ["v1"], "resources": [resource], "operations": [operation]}],
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
        **fields,
    }
    kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration"}
    created = rest.create(kind | {"metadata": {"name": "refuses"}, "webhooks": [webhook]}).checked()
    try:
        yield
    finally:
        rest.delete(path_of(created)).checked()

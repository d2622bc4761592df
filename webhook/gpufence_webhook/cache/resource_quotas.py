"""Which namespaces have a ResourceQuota. It can refuse a pod after we have admitted it."""

import sys
from collections import Counter

from gpufence.kube.client import Api
from gpufence.kube.informer import Informer


class ResourceQuotaCache:
    """Keeps only each one's namespace."""

    def __init__(self, api: Api) -> None:
        self._counts: Counter[str] = Counter()
        self.informer: Informer[str] = Informer(
            api,
            "/api/v1/resourcequotas",
            convert=lambda body: sys.intern(body["metadata"]["namespace"]),
            on_change=self._changed,
        )

    def any_in(self, namespace: str) -> bool:
        return self._counts[namespace] > 0

    def _changed(self, old: str | None, new: str | None) -> None:
        if new:
            self._counts[new] += 1
        if old:
            self._counts[old] -= 1
            if not self._counts[old]:
                del self._counts[old]

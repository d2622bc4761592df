"""For a JupyterHub with KubeSpawner. With its Helm chart, put this in hub.extraConfig. See docs/recipes.md."""

import json

from kubernetes_asyncio.client import ApiException
from kubespawner import KubeSpawner
from tornado.web import HTTPError


class GpuSpawner(KubeSpawner):
    """Shows the user why their pod was refused. JupyterHub would say only "500"."""

    async def _make_create_pod_request(self, pod: object, request_timeout: float) -> bool:
        try:
            return bool(await super()._make_create_pod_request(pod, request_timeout))
        except ApiException as error:
            if error.status != 403:
                raise
            reason = json.loads(error.body)["message"].rpartition("denied the request: ")[2]
            refusal = HTTPError(403, "%s", reason)
            refusal.jupyterhub_message = reason
            raise refusal from error


c = get_config()  # noqa: F821
c.JupyterHub.spawner_class = GpuSpawner
c.KubeSpawner.extra_resource_limits = {"nvidia.com/gpu": "1"}
# The hub's service account must be in gpufence's trustedCreators, or all its users share one allowance.
c.KubeSpawner.extra_annotations = {"gpufence.dev/user": "{unescaped_username}", "gpufence.dev/memory": "4Gi"}
# In a project that waits, the spawn page says what for, until this many seconds have passed.
c.KubeSpawner.start_timeout = 3600

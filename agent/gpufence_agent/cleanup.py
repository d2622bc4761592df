"""Taking the agents' keys off every Node, so that none outlives the installation and keeps a pod off its node."""

from gpufence.api import names
from gpufence.kube.client import Api
from gpufence.kube.conditions import find_condition
from gpufence.kube.errors import ApiError


async def clean_nodes(api: Api) -> int:
    cleaned = 0
    async for page in api.pages("/api/v1/nodes"):
        for node in page["items"]:
            metadata = {
                section: {key: None for key in node["metadata"].get(section, ()) if key.startswith(f"{names.GROUP}/")}
                for section in ("labels", "annotations")
            }
            if not any(metadata.values()) and not find_condition(node, names.HEALTH_CONDITION):
                continue
            patch = {
                "metadata": metadata,
                "status": {"conditions": [{"type": names.HEALTH_CONDITION, "$patch": "delete"}]},
            }
            try:
                await api.patch(f"/api/v1/nodes/{node['metadata']['name']}/status", patch, strategic=True)
                cleaned += 1
            except ApiError as error:
                if error.status != 404:
                    raise
    return cleaned

"""The public names that users and stored objects rely on."""

from typing import Literal

Mode = Literal["Enforce", "Audit"]

GROUP = "gpufence.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
PROJECTS_PATH = f"/apis/{API_VERSION}/gpuprojects"
CONFIGS_PATH = f"/apis/{API_VERSION}/mpsconfigs"
CONFIG_NAME = "default"
DEFAULT_NAMESPACE = "gpufence-system"
VIEWER_ROLE_PATH = "/apis/rbac.authorization.k8s.io/v1/clusterroles/gpufence-viewer"
ADMISSION_PATH = "/apis/admissionregistration.k8s.io/v1"
MUTATING_WEBHOOKS_PATH = f"{ADMISSION_PATH}/mutatingwebhookconfigurations"
VALIDATING_WEBHOOKS_PATH = f"{ADMISSION_PATH}/validatingwebhookconfigurations"
LEASE_NAME = "gpufence-accountant"
WEBHOOKS_NAME = "gpufence"
FIELD_MANAGER = "gpufence"
"""The API server takes it from our User-Agent."""
GATE_POLICY = "gpufence-gate"
SETTINGS_ANNOTATION = f"{GROUP}/settings"

# On pods.
PROJECT_LABEL = f"{GROUP}/project"
USER_ANNOTATION = f"{GROUP}/user"
EXCLUSIVE_ANNOTATION = f"{GROUP}/exclusive"
MEMORY_ANNOTATION = f"{GROUP}/memory"
THREADS_ANNOTATION = f"{GROUP}/thread-percentage"
CONTAINER_MEMORY_PREFIX = f"memory.{GROUP}/"
CONTAINER_THREADS_PREFIX = f"thread-percentage.{GROUP}/"
REQUEST_ANNOTATIONS = (MEMORY_ANNOTATION, THREADS_ANNOTATION, EXCLUSIVE_ANNOTATION)
CONTAINER_PREFIXES = (CONTAINER_MEMORY_PREFIX, CONTAINER_THREADS_PREFIX)
"""These two lists decide a pod's charge, so the chart's policy keeps them from changing."""
GANG_SIZE_ANNOTATION = f"{GROUP}/gang-size"
GANG_ANNOTATION = f"{GROUP}/gang"
PREEMPTIBLE_ANNOTATION = f"{GROUP}/preemptible"
MODEL_ANNOTATION = f"{GROUP}/model"
LINE_ANNOTATIONS = (GANG_SIZE_ANNOTATION, GANG_ANNOTATION, PREEMPTIBLE_ANNOTATION, MODEL_ANNOTATION)
"""These decide how a pod waits, and cannot change either."""
QUOTA_GATE = f"{GROUP}/quota"
QUEUED_AT_ANNOTATION = f"{GROUP}/queued-at"
"""Orders the pods of one second, which is as exact as a creationTimestamp is."""
RELEASED_AT_ANNOTATION = f"{GROUP}/released-at"
"""On the members of a gang, to time its start, and on preemptible pods, for minRuntime."""
PREEMPTED_AT_ANNOTATION = f"{GROUP}/preempted-at"
"""On a pod that is about to be evicted, so that any leader finishes that and keeps the room for the pod that waits."""
LENDER_LABEL = f"{GROUP}/lender"
MODEL_LABEL = f"{GROUP}/model"
CLAIMS_ANNOTATION = f"{GROUP}/claims"
"""The pod's GPU claims, as they were when it was admitted."""
RECORD_ANNOTATIONS = (
    USER_ANNOTATION,
    CLAIMS_ANNOTATION,
    QUEUED_AT_ANNOTATION,
    RELEASED_AT_ANNOTATION,
    PREEMPTED_AT_ANNOTATION,
)
"""Those that gpufence sets."""
CONVERTED_LABEL = f"{GROUP}/dra"
"""On the pods whose claims gpufence has made: "shares", which prefer each other's nodes, or "whole"."""
QUERY_ANNOTATION = f"{GROUP}/query"
TICKET_ANNOTATION = f"{GROUP}/ticket"
"""From mutation to validation, on claims and their templates too. It is of no use once the object is stored."""
TICKET_LABEL = TICKET_ANNOTATION
"""Set to "true" on every object that has a ticket, since the API server tests a label far more cheaply."""

# On workloads.
CREATOR_ANNOTATION = f"{GROUP}/creator"
SCALE_UP_ANNOTATION = f"{GROUP}/scale-up"
SOLE_CREATOR_ANNOTATION = f"{GROUP}/sole-creator"
"""On a Deployment: whose all its ReplicaSets in use are, where that is known."""
WORKLOAD_RECORDS = (CREATOR_ANNOTATION, SCALE_UP_ANNOTATION, SOLE_CREATOR_ANNOTATION)

# On claims. They also get the user annotation.
METERING_LABEL = f"{GROUP}/metering"
POD_UID_ANNOTATION = f"{GROUP}/pod-uid"
TEMPLATE_PREFIX = "gpufence-"
TEMPLATE_LABEL = f"{GROUP}/template"

# NVIDIA's DRA driver.
DRA_PATH = "/apis/resource.k8s.io/v1"
DRA_DRIVER = "gpu.nvidia.com"
GPU_CLASS = "gpu.nvidia.com"
MIG_CLASS = "mig.nvidia.com"
GPU_CLASSES = (GPU_CLASS, MIG_CLASS, "vfio.gpu.nvidia.com")

# In containers.
QUOTA_VARIABLE = "GPU_QUOTA"
MEMORY_VARIABLE = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
THREADS_VARIABLE = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
DEVICES_VARIABLE = "NVIDIA_VISIBLE_DEVICES"
PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
HARD_LIMIT_VARIABLE = "NVIDIA_GPU_MEMORY_LIMIT"
SOFT_LIMIT_VARIABLE = "NVIDIA_GPU_MEMORY_REQUEST"

# On nodes.
INVENTORY_ANNOTATION = f"{GROUP}/inventory"
VRAM_TOTAL_ANNOTATION = f"{GROUP}/vram-total-mib"
VRAM_FREE_ANNOTATION = f"{GROUP}/vram-free-mib"
VRAM_AVAILABLE_ANNOTATION = f"{GROUP}/vram-available-mib"
HEALTH_LABEL = f"{GROUP}/health"
SHARING_LABEL = f"{GROUP}/sharing"
SHARING_PENDING = "pending"
"""That label's value from when a node first offers GPUs until its agent has published."""
SHARE_MEMORY_LABEL = f"{GROUP}/share-memory-mib"
SHARE_GIB_LABEL = f"{GROUP}/share-memory-gib"
SHARE_THREADS_LABEL = f"{GROUP}/share-thread-percentage"
HARD_LIMITS_LABEL = f"{GROUP}/hard-limits"
PAUSE_LABEL = f"{GROUP}/pause-agent"
HEALTH_CONDITION = "GPUHealthy"

# Others' labels on nodes.
NVIDIA_SHARING_LABEL = "nvidia.com/gpu.sharing-strategy"
NVIDIA_REPLICAS_LABEL = "nvidia.com/gpu.replicas"
GKE_SHARING_LABEL = "cloud.google.com/gke-gpu-sharing-strategy"
GKE_CLIENTS_LABEL = "cloud.google.com/gke-max-shared-clients-per-gpu"


def is_request_key(key: str) -> bool:
    return key in REQUEST_ANNOTATIONS or key in LINE_ANNOTATIONS or key.startswith(CONTAINER_PREFIXES)


def is_always_shared(resource: str) -> bool:
    """NVIDIA's plugin gives this suffix to a resource that it shares, when set to rename them."""
    return resource.endswith(".shared")


def config_path(namespace: str) -> str:
    return f"/apis/{API_VERSION}/namespaces/{namespace}/mpsconfigs/{CONFIG_NAME}"

image:
  # No image is published. Build deploy/Dockerfile, push it, and name it here.
  repository: gpufence
  # Empty means the chart's appVersion.
  tag: ""
  # Pins the image, and wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets in the release's namespace.
  pullSecrets: []

# Enforce injects limits and refuses pods. Audit only labels, counts and warns, and fails open:
# install in Audit on a cluster that already runs GPU pods.
mode: Enforce

# A GPU pod in a namespace with no GPUProject. Deny, because Allow lets anyone who can create a namespace leave
# every quota behind.
unassignedNamespaces: Deny

# The ResourceClaims for NVIDIA's DRA driver that no quota can count: those with allocationMode All, adminAccess or a
# sharing configuration, and all of them before Kubernetes 1.34. Deny or Allow.
unmeteredClaims: Deny

# The webhook is never called for these, nor for kube-system and the release's own namespace. The GPU operator must
# be among them: its pods set NVIDIA_VISIBLE_DEVICES, and have to start while gpufence is down.
exemptNamespaces:
  - gpu-operator
  - gpu-operator-resources
  - nvidia-gpu-operator
  - nvidia-device-plugin

# Resources whose units are capped with MPS limits, or given whole. Exact names.
shareableResources:
  - nvidia.com/gpu
  - nvidia.com/gpu.shared

# Resources that say their size in their name. Each pattern must match the whole name, and has one group, around
# the size in Gi.
sizedResources:
  - nvidia[.]com/mig-(?:[0-9]+c[.])?[0-9]+g[.]([0-9]+)gb.*

devicePlugin:
  # NVIDIA, or GKE for Google's, whose MPS shares are only variables that a grant must not raise. Nodes that exist are
  # told apart by their labels, so this matters for those that an autoscaler has yet to add.
  vendor: NVIDIA
  # The ways of sharing under which the plugin gives one container several units: mps, time-slicing. Elsewhere it
  # fails the pod, so such pods are kept away. In NVIDIA's plugin, this is failRequestsGreaterThanOne: false.
  severalUnitsOn: [time-slicing]

# Accounts that create pods or workloads for people, such as system:serviceaccount:hub:jupyterhub. They may name the
# person in the annotation gpufence.dev/user. Where they name nobody, perUser does not apply. Any other account is a
# user itself, and all that it creates shares one allowance. List your backup tool's account too, so that a restore
# keeps each workload's creator.
trustedCreators: []

# The length of one project's line. Beyond it a pod is refused, unless its user has less than a hundredth of that
# waiting.
maxWaitingPods: 20000

# The API groups of operators that make GPU pods. Whoever applies one of their resources is warned of a gang that can
# never form or fit, and of pods that would be refused. Nothing is refused here.
customWorkloadGroups:
  - kubeflow.org
  - trainer.kubeflow.org
  - jobset.x-k8s.io
  - leaderworkerset.x-k8s.io
  - ray.io
  - batch.volcano.sh
  - workload.codeflare.dev

watchdog:
  # Where a project asks for evictions: how long a finding must outlast its warning Event.
  graceSeconds: 60
  # For the whole cluster, so that a fault in the readings cannot empty it before someone notices. 0 allows none.
  evictionsPerMinute: 3

recovery:
  # Evicts a pod whose GPU is lost, if a controller will re-create it. Off, because that ends whatever else it does.
  enabled: false

monitoring:
  # These two need the Prometheus operator.
  podMonitor:
    enabled: false
    interval: 30s
  rules:
    enabled: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
  # What your Prometheus selects monitors and rules by, such as {release: kube-prometheus-stack}.
  labels: {}
  # The metrics name users and their pods, so a NetworkPolicy keeps their ports to these namespaces and the release's
  # own. Add your Prometheus's if it is not here. It has no effect without a network plugin that enforces it.
  networkPolicy:
    enabled: true
    namespaces:
      - monitoring
      - observability
      - prometheus
      - kube-prometheus-stack
      - kube-system # AKS
      - gmp-system # GKE
      - gke-gmp-system
      - openshift-monitoring
      - openshift-user-workload-monitoring
      - cattle-monitoring-system # Rancher

crds:
  # Off if something else applies them. They upgrade with the chart, and stay on uninstall so that projects do.
  enabled: true

tls:
  # helm: Helm makes a CA and certificate once, and finds them again at each upgrade. Argo CD and `helm template`
  #   cannot look them up, and would make new ones at every render.
  # certManager: cert-manager issues and renews the certificate, and injects the CA.
  # existingSecret: your own kubernetes.io/tls Secret, for <release>-webhook.<namespace>.svc.
  mode: helm
  # An Issuer or ClusterIssuer, such as {kind: ClusterIssuer, name: corp}. Empty makes a private CA.
  issuerRef: {}
  # For existingSecret: the Secret's name, and the PEM text of the CA that signed it.
  secretName: ""
  caBundle: ""

webhook:
  # GPU pods cannot be created while no replica is up, so one is too few.
  replicas: 2
  # How long the API server waits for a verdict on a GPU pod.
  timeoutSeconds: 10
  # GKE's private clusters let the control plane reach 10250 on pods without a firewall rule.
  port: 10250
  metricsPort: 9402
  # For networks in which the API server cannot reach pods, such as EKS with Calico. Choose a free port then: the
  # kubelet has 10250.
  hostNetwork: false
  # Sized for 10,000 GPU pods (docs/performance.md). No CPU limit: throttling would delay every GPU pod.
  resources:
    requests: {cpu: 100m, memory: 160Mi}
    limits: {memory: 512Mi}
  # So that it is scheduled, and not evicted, when the cluster is full.
  priorityClassName: system-cluster-critical
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  networkPolicy:
    # The webhook answers only on secret paths, which the API server knows. To keep everyone else from its port
    # altogether, list the API server's addresses here, such as [10.0.0.0/28].
    apiServerCidrs: []

agent:
  enabled: true
  # Between samples. A change of health is published within this time. An H100's driver remembers about 14 s of each
  # process's activity, so a longer interval can take a bursty pod for idle.
  intervalSeconds: 10
  # After this long without an answer from NVML, the node's GPUs are published as failed.
  nvmlTimeoutSeconds: 8
  # After this long without news from a node's agent, its health is unknown. An agent writes at least every 120 s.
  staleAfterSeconds: 300
  # What one GPU draws at rest. 0 learns it for each GPU while that is quiet, which a busy one may never be.
  idleWatts: 0
  metricsPort: 9403
  # The runtime that puts NVML into the container without taking a GPU: usually "nvidia". Empty where that is the
  # default runtime, or with driverRoot.
  runtimeClassName: ""
  # Gets NVML through the GPU operator's NRI plugin instead, without privileges: see deploy/values/gpu-operator-nri.yaml.
  nri: false
  # The driver's folder on the host, where there is no NVIDIA runtime: /home/kubernetes/bin/nvidia on GKE, or
  # /run/nvidia/driver under the GPU operator. It needs `privileged` too.
  driverRoot: ""
  # Only for driverRoot: nothing else opens the GPU devices to a container that has no GPU.
  privileged: false
  # Reads MIG devices through the NVIDIA runtime. Off because it needs CAP_SYS_ADMIN, which this then grants.
  migMonitoring: false
  # The kubelet's root folder, which holds the socket that says who has which GPU.
  kubeletRoot: /var/lib/kubelet
  # Simulated GPUs in place of NVML, in the format of `gpufence agent --simulate`. Only for trying gpufence out.
  simulate: {}
  # Sized for 8 GPUs and 384 containers (docs/performance.md).
  resources:
    requests: {cpu: 20m, memory: 144Mi}
    limits: {memory: 384Mi}
  priorityClassName: system-node-critical
  # If set, this replaces gpuNodeLabels as the way to find GPU nodes.
  nodeSelector: {}
  # The agent runs on nodes that have any of these labels. An empty value matches every value.
  gpuNodeLabels:
    nvidia.com/gpu.present: "true" # GPU operator
    feature.node.kubernetes.io/pci-10de.present: "true" # Node feature discovery, by its configuration
    feature.node.kubernetes.io/pci-0300_10de.present: "true"
    feature.node.kubernetes.io/pci-0302_10de.present: "true"
    cloud.google.com/gke-accelerator: ""
    kubernetes.azure.com/accelerator: nvidia
    karpenter.k8s.aws/instance-gpu-manufacturer: nvidia
  # GPU nodes are tainted in many ways, and the agent belongs on all of them.
  tolerations:
    - {operator: Exists, effect: NoSchedule}
  podAnnotations: {}

pipelines:
  # The GPUPipeline controller and its HTTP API. Off, because it needs the right to scale any workload.
  enabled: false
  port: 9443
  metricsPort: 9402
  resources:
    requests: {cpu: 20m, memory: 128Mi}
    limits: {memory: 384Mi}
  priorityClassName: ""
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: []
  affinity: {}
  podAnnotations: {}

cleanup:
  # After uninstalling, a Job takes the agents' labels off the Nodes. A stale `failed` would keep pods off its node.
  enabled: true

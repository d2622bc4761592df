# The worker gets simulated GPUs. `make kind` uses this.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
name: gpufence
nodes:
  - role: control-plane
  - role: worker
featureGates: {DRAConsumableCapacity: true}

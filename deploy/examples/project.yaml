# A platform admin applies this: two namespaces that share one quota.
apiVersion: v1
kind: Namespace
metadata: {name: vision-dev}
---
apiVersion: v1
kind: Namespace
metadata: {name: vision-prod}
---
apiVersion: gpufence.dev/v1alpha1
kind: GPUProject
metadata: {name: vision}
spec:
  namespaces: [vision-dev, vision-prod]
  quota: {gpus: 8, exclusiveGpus: 2, memory: 64Gi, threadPercentage: 400}
  perContainer: {gpus: 2, memory: 16Gi, threadPercentage: 50}
  whenFull: Wait   # a pod that does not fit waits in line, and is not refused

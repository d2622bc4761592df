apiVersion: v2
name: gpufence
description: Share NVIDIA GPUs with project quotas, CUDA MPS limits and GPU health, on the stock scheduler.
type: application
version: 0.2.0
appVersion: "0.2.0"
# The suffix admits vendors' versions, such as 1.30.2-gke.100.
kubeVersion: ">=1.30.0-0"
keywords: [gpu, nvidia, mps, quota]
annotations:
  artifacthub.io/license: Apache-2.0

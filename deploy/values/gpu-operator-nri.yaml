# For NVIDIA's GPU operator 26.7 or later in its NRI mode, which has no RuntimeClass. It follows the operator's source,
# and has not been run on a GPU node.
#
# The operator must allow gpufence's namespace to monitor GPUs. In its own values:
#   toolkit:
#     env: [{name: NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES, value: gpufence-system}]
agent:
  nri: true
  # The operator then waits for the agent to stop before a driver upgrade or a MIG change.
  nodeSelector: {nvidia.com/gpu.deploy.client: "true"}

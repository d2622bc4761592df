# For NVIDIA's GPU operator. It follows NVIDIA's documentation, and has not been run on a GPU node.
# To turn MPS on, see ../mps-device-plugin-config.yaml. For the operator's NRI mode, use gpu-operator-nri.yaml.
agent:
  runtimeClassName: nvidia
  # The agent leaves a node as soon as any release of the operator pauses its own pods there. With this, which needs
  # 26.7 or later, the operator also waits for that:
  # nodeSelector: {nvidia.com/gpu.deploy.client: "true"}

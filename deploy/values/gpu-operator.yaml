# For NVIDIA's GPU operator. It follows NVIDIA's documentation, and has not been run on a GPU node.
# To turn MPS on, see ../mps-device-plugin-config.yaml.
agent:
  runtimeClassName: nvidia
  # The operator's NRI mode has no RuntimeClass. There, use these instead:
  # runtimeClassName: ""
  # driverRoot: /run/nvidia/driver
  # privileged: true

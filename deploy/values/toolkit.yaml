# For nodes with the driver, the NVIDIA container toolkit and the device plugin, installed by hand. It follows
# NVIDIA's documentation, and has not been run on a GPU node.
#
# Label each GPU node: kubectl label node NAME nvidia.com/gpu.present=true
agent:
  # A RuntimeClass with `handler: nvidia` must exist. Leave this empty where nvidia is the default runtime.
  runtimeClassName: nvidia

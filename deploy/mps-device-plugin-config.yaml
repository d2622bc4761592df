# Makes NVIDIA's device plugin share each GPU four ways under MPS. It follows NVIDIA's documentation, and has not been
# run on a GPU node. One unit can get a quarter of a GPU at most, whatever gpufence grants it.
#
#   kubectl apply -f deploy/mps-device-plugin-config.yaml
#   kubectl patch clusterpolicy cluster-policy --type merge \
#     -p '{"spec": {"devicePlugin": {"config": {"name": "device-plugin-config", "default": "whole"}}}}'
#   kubectl label node NAME nvidia.com/device-plugin.config=mps
apiVersion: v1
kind: ConfigMap
metadata: {name: device-plugin-config, namespace: gpu-operator}
data:
  whole: |
    version: v1
  mps: |
    version: v1
    sharing:
      mps:
        resources:
          - {name: nvidia.com/gpu, replicas: 4}

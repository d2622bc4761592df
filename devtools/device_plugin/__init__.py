"""A stand-in for NVIDIA's device plugin. It runs in the cluster, from the gpufence image and a ConfigMap."""

"""`make e2e`: a whole node, with a real kubelet, containerd and kube-proxy, in namespaces of its own."""

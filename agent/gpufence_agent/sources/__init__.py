"""Everything that the agent reads: the GPUs, the kubelet and /proc."""

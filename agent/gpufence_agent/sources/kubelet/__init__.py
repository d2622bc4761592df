"""What the kubelet knows about this node: its pods, their processes and their devices."""

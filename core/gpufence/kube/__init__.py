"""Access to the Kubernetes API as plain JSON: requests, watch caches and Lease election."""

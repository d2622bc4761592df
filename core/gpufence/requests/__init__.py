"""From a pod to what it requests, and from there to what it is granted and charged. All pure."""

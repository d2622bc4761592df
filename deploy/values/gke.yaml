# For GKE Standard, with Google's driver installer and device plugin. It follows Google's documentation, and has not
# been run on GKE. Pods that use MPS there must set hostIPC: true.
devicePlugin:
  vendor: GKE
  # It allows several units only under MPS, on a node with one GPU.
  severalUnitsOn: []
agent:
  driverRoot: /home/kubernetes/bin/nvidia
  privileged: true
  # GKE allows the system priority classes only in namespaces with a ResourceQuota for them.
  priorityClassName: ""
webhook:
  priorityClassName: ""

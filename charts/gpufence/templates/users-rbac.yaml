apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpufence-view
  labels:
    {{- include "gpufence.labels" (list . "users") | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [gpufence.dev], resources: [mpsconfigs], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpufence-admin
  labels:
    {{- include "gpufence.labels" (list . "users") | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - {apiGroups: [gpufence.dev], resources: [mpsconfigs], verbs: [create, update, patch, delete, deletecollection]}
---
# For all of `gpufence gpus`, `pods`, `projects` and `doctor`. Bind it with a ClusterRoleBinding.
# It reads every pod's spec, and with it any secret that is written there in plain text.
# It must not read the webhook configurations, whose paths are secret.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpufence-viewer
  annotations:
    # Read by the commands, so that they judge as the webhook does.
    gpufence.dev/settings: {{ include "gpufence.settings" . | quote }}
  labels:
    {{- include "gpufence.labels" (list . "users") | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [namespaces, nodes, pods], verbs: [get, list, watch]}
  - {apiGroups: [gpufence.dev], resources: [gpuprojects, mpsconfigs, gpupipelines], verbs: [get, list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses, resourceslices, resourceclaims], verbs: [get, list, watch]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], resourceNames: [gpufence-viewer], verbs: [get]}

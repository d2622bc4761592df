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

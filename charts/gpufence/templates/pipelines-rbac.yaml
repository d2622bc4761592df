{{- if .Values.pipelines.enabled -}}
{{- $who := list . "pipelines" -}}
{{ include "gpufence.account" $who }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpufence-pipelines
  labels:
    {{- include "gpufence.labels" $who | nindent 4 }}
rules:
  - {apiGroups: [gpufence.dev], resources: [gpupipelines], verbs: [get, list, watch, patch]}
  - {apiGroups: [gpufence.dev], resources: [gpupipelines/status], verbs: [patch]}
  - {apiGroups: [gpufence.dev], resources: [gpuprojects, mpsconfigs], verbs: [get, list, watch]}
  - {apiGroups: [apps], resources: [deployments, statefulsets], verbs: [get, list, watch]}
  - {apiGroups: [apps], resources: [deployments/scale, statefulsets/scale], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
---
{{ include "gpufence.role" (list . "pipelines" (list (dict "apiGroups" (list "coordination.k8s.io") "resources" (list "leases") "verbs" (list "get" "list" "watch" "create" "update" "patch" "delete")))) }}
{{- range $role, $verbs := dict "view" "get, list, watch" "edit" "create, update, patch, delete, deletecollection" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpufence-pipelines-{{ $role }}
  labels:
    {{- include "gpufence.labels" $who | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - {apiGroups: [gpufence.dev], resources: [gpupipelines], verbs: [{{ $verbs }}]}
{{- end }}
{{- end }}

{{- if .Values.agent.enabled -}}
{{ include "gpufence.account" (list . "agent") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpufence-agent
  labels:
    {{- include "gpufence.labels" (list . "agent") | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
  # Which GPU a claim has been given, and how much of it.
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  # RBAC cannot say "its own Node", so the policy gpufence-node-keys does.
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
{{- end }}

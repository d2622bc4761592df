{{ include "gpufence.account" (list . "webhook") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpufence-webhook
  labels:
    {{- include "gpufence.labels" (list . "webhook") | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [namespaces, nodes, pods, resourcequotas], verbs: [get, list, watch]}
  # To release a pod, to say why it waits, and to record a loan. The policy gpufence-own-gate allows nothing else.
  - {apiGroups: [""], resources: [pods, pods/status], verbs: [patch]}
  # To mark a stale node's health as unknown. The policy gpufence-node-keys allows nothing else.
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  # To find who created the workload that a pod comes from.
  - {apiGroups: [""], resources: [replicationcontrollers], verbs: [get]}
  - {apiGroups: [apps], resources: [replicasets, statefulsets, daemonsets], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs, cronjobs], verbs: [get]}
  # To record who scaled one up. The policy gpufence-own-workload-keys allows nothing else.
  - {apiGroups: [""], resources: [replicationcontrollers], verbs: [patch]}
  - {apiGroups: [apps], resources: [deployments, replicasets, statefulsets], verbs: [get, patch]}
  - {apiGroups: [apps], resources: [replicasets], verbs: [list]}
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, resourceslices, resourceclaims, resourceclaimtemplates]
    verbs: [get, list, watch]
  # For allocation: DRA. The policy gpufence-claim-templates keeps this to templates of its own.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], verbs: [create, delete]}
  # To keep its paths secret. The policy gpufence-own-paths allows nothing else.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [gpufence]
    verbs: [get, list, watch, update]
  # To evict a gang whole or not at all, and to warn of a preemptible pod that has one.
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  # For findings, preemption, and pods that cannot start.
  - {apiGroups: [""], resources: [events, pods/eviction], verbs: [create]}
  - {apiGroups: [gpufence.dev], resources: [gpuprojects, mpsconfigs], verbs: [get, list, watch]}
  - {apiGroups: [gpufence.dev], resources: [gpuprojects/status, mpsconfigs/status], verbs: [update]}
---
{{- $leases := dict "apiGroups" (list "coordination.k8s.io") "resources" (list "leases") }}
{{- $create := merge (dict "verbs" (list "create")) $leases }}
{{- $keep := merge (dict "verbs" (list "get" "update") "resourceNames" (list "gpufence-accountant")) $leases }}
{{- $events := dict "apiGroups" (list "") "resources" (list "events") "verbs" (list "get" "list" "watch") }}
{{ include "gpufence.role" (list . "webhook" (list $create $keep $events)) }}

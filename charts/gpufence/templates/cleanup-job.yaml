{{- if .Values.cleanup.enabled -}}
{{- $who := list . "cleanup" -}}
{{- $hook := dict "helm.sh/hook" "post-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded,hook-failed" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpufence.metadata" $who | nindent 2 }}
  annotations: {{ toJson $hook }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpufence-cleanup
  labels:
    {{- include "gpufence.labels" $who | nindent 4 }}
  annotations: {{ toJson $hook }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  # To release the pods that are still waiting.
  - {apiGroups: [""], resources: [pods], verbs: [list, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpufence-cleanup
  labels:
    {{- include "gpufence.labels" $who | nindent 4 }}
  annotations: {{ toJson $hook }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpufence-cleanup}
subjects:
  {{- include "gpufence.subject" $who | nindent 2 }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "gpufence.metadata" $who | nindent 2 }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "1") $hook | toJson }}
spec:
  backoffLimit: 2
  activeDeadlineSeconds: 280
  template:
    metadata:
      labels:
        {{- include "gpufence.labels" $who | nindent 8 }}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ include "gpufence.name" . }}-cleanup
      {{- include "gpufence.pullSecrets" . | nindent 6 }}
      enableServiceLinks: false
      nodeSelector: {{ toJson .Values.webhook.nodeSelector }}
      tolerations: {{ toJson .Values.webhook.tolerations }}
      containers:
        - name: cleanup
          {{- include "gpufence.image" . | nindent 10 }}
          args: [cleanup]
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            {{- include "gpufence.restricted" . | nindent 12 }}
{{- end }}

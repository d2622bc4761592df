# Owned by the chart so that uninstalling deletes it: a ledger counted under an earlier Lease is never trusted.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: gpufence-accountant
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gpufence.labels" (list . "webhook") | nindent 4 }}

apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: gpufence
  labels:
    {{- include "gpufence.labels" (list . "webhook") | nindent 4 }}
  annotations:
    {{- include "gpufence.webhookAnnotations" . | nindent 4 }}
webhooks:
  - name: pods.gpufence.dev
    {{- include "gpufence.webhook" (list . "mutate") | nindent 4 }}
    {{- include "gpufence.podRules" . | nindent 4 }}
    {{- include "gpufence.podConditions" . | nindent 4 }}
    sideEffects: None
    # A later webhook may add a GPU container.
    reinvocationPolicy: IfNeeded

  # Records the creator, on the workload's own metadata. Its template is never changed.
  - name: workloads.gpufence.dev
    {{- include "gpufence.webhook" (list . "mutate") | nindent 4 }}
    {{- include "gpufence.workloadRules" . | nindent 4 }}
    reinvocationPolicy: IfNeeded

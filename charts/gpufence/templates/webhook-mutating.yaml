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
  {{- if .Values.agent.enabled }}

  # Marks a node as pending from its first GPU until its agent has published. Called once for each new GPU node.
  - name: nodes.gpufence.dev
    {{- include "gpufence.webhook" (list . "mutate") | nindent 4 }}
    failurePolicy: Ignore
    timeoutSeconds: 2
    sideEffects: None
    objectSelector:
      matchExpressions: [{key: {{ include "gpufence.sharingLabel" $ }}, operator: DoesNotExist}]
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes/status], operations: [UPDATE]}
    matchConditions:
      - name: first-gpu
        expression: >-
          [oldObject, object].map(node, [node.?status.?allocatable.orValue({})].exists(amounts,
            {{- include "gpufence.cel.hasGpu" . | nindent 12 }})) == [false, true]
  {{- end }}

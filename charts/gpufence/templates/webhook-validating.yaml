{{- $failurePolicy := ternary "Ignore" "Fail" (eq .Values.mode "Audit") -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: gpufence
  labels:
    {{- include "gpufence.labels" (list . "webhook") | nindent 4 }}
  annotations:
    {{- include "gpufence.webhookAnnotations" . | nindent 4 }}
webhooks:
  - name: pods.gpufence.dev
    {{- include "gpufence.exposedWebhook" (list . "validate") | nindent 4 }}
    {{- include "gpufence.podRules" . | nindent 4 }}
    failurePolicy: {{ $failurePolicy }}
    # It reserves quota.
    sideEffects: NoneOnDryRun
    # Mutation has labelled nearly every pod that matters, and a label is far cheaper to test than an expression.
    objectSelector:
      matchExpressions: [{key: {{ include "gpufence.projectLabel" $ }}, operator: Exists}]

  - name: unlabelled-pods.gpufence.dev
    {{- include "gpufence.exposedWebhook" (list . "validate") | nindent 4 }}
    {{- include "gpufence.podRules" . | nindent 4 }}
    {{- include "gpufence.podConditions" . | nindent 4 }}
    failurePolicy: {{ $failurePolicy }}
    sideEffects: NoneOnDryRun
    objectSelector:
      matchExpressions: [{key: {{ include "gpufence.projectLabel" $ }}, operator: DoesNotExist}]

  # A pod that got its first GPU after mutation has no ticket. The webhook above waits for this one's voucher.
  - name: judge-late-pods.gpufence.dev
    {{- include "gpufence.webhook" (list . "validate") | nindent 4 }}
    {{- include "gpufence.podRules" . | nindent 4 }}
    {{- include "gpufence.podConditions" . | nindent 4 }}
    failurePolicy: Ignore
    sideEffects: NoneOnDryRun
    objectSelector:
      matchExpressions:
        - {key: {{ include "gpufence.projectLabel" $ }}, operator: DoesNotExist}
        - {key: {{ include "gpufence.ticketLabel" $ }}, operator: DoesNotExist}

  # Likewise, the first of these two waits for the second.
  - name: ephemeral-containers.gpufence.dev
    {{- include "gpufence.exposedWebhook" (list . "validate") | nindent 4 }}
    {{- include "gpufence.ephemeralRules" . | nindent 4 }}
    failurePolicy: {{ $failurePolicy }}
    sideEffects: None

  - name: judge-ephemeral-containers.gpufence.dev
    {{- include "gpufence.webhook" (list . "validate") | nindent 4 }}
    {{- include "gpufence.ephemeralRules" . | nindent 4 }}
    failurePolicy: Ignore
    sideEffects: NoneOnDryRun

  - name: workloads.gpufence.dev
    {{- include "gpufence.webhook" (list . "validate") | nindent 4 }}
    {{- include "gpufence.workloadRules" . | nindent 4 }}
    sideEffects: None

  {{- with .Values.customWorkloadGroups }}
  # Only warns: of a gang that can never form or fit, and of pods that would be refused.
  - name: custom-workloads.gpufence.dev
    {{- include "gpufence.webhook" (list $ "validate") | nindent 4 }}
    {{- include "gpufence.namespaceSelector" $ | nindent 4 }}
    failurePolicy: Ignore
    timeoutSeconds: 2
    sideEffects: None
    rules:
      - {apiGroups: {{ toJson . }}, apiVersions: ["*"], resources: ["*"], operations: [CREATE, UPDATE], scope: Namespaced}
    matchConditions:
      - name: spec-changed
        expression: oldObject == null || object.?spec != oldObject.?spec
  {{- end }}

  - name: claims.gpufence.dev
    {{- include "gpufence.exposedWebhook" (list . "validate") | nindent 4 }}
    {{- include "gpufence.claimRules" . | nindent 4 }}
    failurePolicy: {{ $failurePolicy }}
    sideEffects: NoneOnDryRun

  # Fails open: the tighter value wins whatever is stored, and a project must be editable during an outage.
  - name: policies.gpufence.dev
    {{- include "gpufence.webhook" (list . "validate") | nindent 4 }}
    failurePolicy: Ignore
    timeoutSeconds: 5
    sideEffects: None
    rules:
      - apiGroups: [gpufence.dev]
        apiVersions: [v1alpha1]
        resources: [gpuprojects, mpsconfigs]
        operations: [CREATE, UPDATE]
    matchConditions:
      - name: spec-changed
        expression: oldObject == null || object.?spec != oldObject.?spec

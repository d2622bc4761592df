{{- $project := include "gpufence.projectLabel" . -}}
# A policy and not a webhook, so that pod updates never depend on gpufence being up.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpufence-pod-keys
  labels:
    {{- include "gpufence.labels" (list . "webhook") | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    {{- include "gpufence.namespaceSelector" . | nindent 4 }}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/status], operations: [UPDATE]}
  variables:
    - name: before
      expression: oldObject.metadata.?annotations.orValue({})
    - name: after
      expression: object.metadata.?annotations.orValue({})
    - name: changed
      expression: >-
        (variables.before.filter(k, variables.after[?k] != variables.before[?k])
          + variables.after.filter(k, !(k in variables.before))).filter(k, k.matches(
          '{{ include "gpufence.immutableAnnotations" $ }}'))
  validations:
    - expression: >-
        object.metadata.?labels[?'{{ $project }}'] == oldObject.metadata.?labels[?'{{ $project }}']
      message: the label {{ $project }} follows from the namespace, and cannot be changed
      reason: Forbidden
    - expression: size(variables.changed) == 0
      messageExpression: >-
        'the annotation ' + variables.changed[0]
        + ' decides what the pod is charged, so it cannot change: create the pod again instead'
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpufence-pod-keys
  labels:
    {{- include "gpufence.labels" (list . "webhook") | nindent 4 }}
spec:
  policyName: gpufence-pod-keys
  validationActions: {{ ternary "[Warn, Audit]" "[Deny]" (eq .Values.mode "Audit") }}

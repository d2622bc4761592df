{{- $creator := include "gpufence.creatorAnnotation" . -}}
# The webhook records each GPU workload's creator, but fails open. This keeps the record honest while it is down.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpufence-creator
  labels:
    {{- include "gpufence.labels" (list . "webhook") | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    {{- include "gpufence.namespaceSelector" . | nindent 4 }}
    resourceRules:
      {{- include "gpufence.workloadResources" . | nindent 6 }}
  matchConditions:
    - name: not-a-controller
      expression: >-
        !request.userInfo.username.matches(
          '^system:(kube-controller-manager|serviceaccount:kube-system:(deployment|cronjob)-controller)$')
    - name: may-not-name-others
      expression: {{ printf "!(request.userInfo.username in %s)" (toJson (append .Values.trustedCreators (include "gpufence.webhookAccount" .))) | quote }}
  variables:
    - name: trusted
      expression: {{ printf "dyn(%s)" (toJson .Values.trustedCreators) | quote }}
    - name: after
      expression: dyn(object)
    - name: before
      expression: "oldObject == null ? dyn({}) : dyn(oldObject)"
    - name: creator
      expression: variables.after.metadata.?annotations[?'{{ $creator }}']
    - name: named
      expression: >-
        [variables.before, variables.after].map(w,
          [w, w.?spec.?template.orValue({}), w.?spec.?jobTemplate.orValue({}),
            w.?spec.?jobTemplate.?spec.?template.orValue({})]
          .map(part, part.?metadata.?annotations[?'{{ include "gpufence.userAnnotation" $ }}'].orValue('')))
    - name: work
      expression: >-
        [variables.before, variables.after].map(w, w.?spec.?jobTemplate.orValue(w).?spec.?template.?spec.orValue({}))
        .map(pod, [dyn(pod.?volumes.orValue([])), dyn((pod.?initContainers.orValue([]) + pod.?containers.orValue([])).map(c,
          ['image', 'command', 'args', 'workingDir', 'env', 'envFrom', 'volumeMounts', 'lifecycle', 'startupProbe',
            'readinessProbe', 'livenessProbe'].map(k, c[?k].orValue(''))))])
  validations:
    - expression: >-
        variables.creator.orValue(request.userInfo.username) == request.userInfo.username
        || (variables.creator == variables.before.?metadata.?annotations[?'{{ $creator }}']
          && (variables.named[0] == variables.named[1] || !(variables.creator.value() in variables.trusted)))
      message: "the annotation {{ $creator }} records who created this workload, and cannot name someone else: remove it"
      reason: Forbidden
    - expression: >-
        variables.creator.orValue(request.userInfo.username) == request.userInfo.username
        || (variables.work[0] == variables.work[1] && (
          variables.after.spec.?replicas.orValue(0) <= variables.before.?spec.?replicas.orValue(0)
          || !({{ include "gpufence.cel.isNoAutoscaler" . | indent 12 | trim }})))
      messageExpression: >-
        'whoever scales up a GPU workload, or changes what it runs, answers for it. gpufence cannot record that just '
        + 'now: try again, or also set the annotation {{ $creator }} to ' + request.userInfo.username
      reason: Forbidden
    - expression: >-
        !variables.after.spec.?jobTemplate.?metadata.?annotations[?'{{ $creator }}'].hasValue()
      message: "the annotation {{ $creator }} is gpufence's to write: remove it from the jobTemplate"
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpufence-creator
  labels:
    {{- include "gpufence.labels" (list . "webhook") | nindent 4 }}
spec:
  policyName: gpufence-creator
  validationActions: {{ ternary "[Warn, Audit]" "[Deny]" (eq .Values.mode "Audit") }}

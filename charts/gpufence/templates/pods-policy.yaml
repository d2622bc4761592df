{{- $project := include "gpufence.projectLabel" . -}}
{{- $lender := include "gpufence.lenderLabel" . -}}
{{- $model := include "gpufence.modelLabel" . -}}
{{- $notTheWebhook := printf "request.userInfo.username != '%s'" (include "gpufence.webhookAccount" .) -}}
{{- $actions := ternary "[Warn, Audit]" "[Deny]" (eq .Values.mode "Audit") -}}
# Policies and not a webhook, so that they hold while gpufence is down, and no other update depends on it.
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
  matchConditions:
    # The policy gpufence-own-gate is stricter with it.
    - {name: not-the-webhook, expression: {{ quote $notTheWebhook }}}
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
    - expression: >-
        object.metadata.?labels[?'{{ $lender }}'] == oldObject.metadata.?labels[?'{{ $lender }}']
      message: the label {{ $lender }} says whose quota the pod runs on, and only gpufence sets it
      reason: Forbidden
    - expression: >-
        object.metadata.?labels[?'{{ $model }}'] == oldObject.metadata.?labels[?'{{ $model }}']
      message: the label {{ $model }} says which GPU model the pod was given, and only gpufence sets it
      reason: Forbidden
    - expression: size(variables.changed) == 0
      messageExpression: >-
        'the annotation ' + variables.changed[0]
        + ' decides what the pod is charged or how it waits, so it cannot change: create the pod again instead'
      reason: Forbidden
    # A pod's user cannot change, so unlike a workload, it cannot pass to whoever changes what it runs.
    - expression: >-
        request.?subResource.orValue('') != '' || !object.metadata.?labels[?'{{ $project }}'].hasValue()
        || [[oldObject, object].map(pod, pod.spec.containers.map(c, c.?image.orValue(''))
          + pod.spec.?initContainers.orValue([]).map(c, c.?image.orValue('')))].all(images, images[0] == images[1])
        || variables.before[?'{{ include "gpufence.userAnnotation" . }}'].orValue('') == request.userInfo.username
        || request.userInfo.username in {{ toJson .Values.trustedCreators }}
        || !({{ include "gpufence.cel.isNoAutoscaler" . | indent 10 | trim }})
      message: "this GPU pod counts as someone else's, so you cannot change its image: edit its workload, or create it again"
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
  validationActions: {{ $actions }}
---
{{- $gate := include "gpufence.quotaGate" . }}
# Apart from the one above, so that `gpufence release` can switch it off alone.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpufence-gate
  labels:
    {{- include "gpufence.labels" (list . "webhook") | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    {{- include "gpufence.namespaceSelector" . | nindent 4 }}
    objectSelector:
      matchExpressions: [{key: {{ $project }}, operator: Exists}]
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
  matchConditions:
    - {name: not-the-webhook, expression: {{ quote $notTheWebhook }}}
  validations:
    - expression: >-
        [oldObject, object].map(pod, pod.spec.?schedulingGates.orValue([]).exists(g, g.name == '{{ $gate }}'))
        != [true, false]
      messageExpression: >-
        'only gpufence removes the gate {{ $gate }}, when the pod has its quota. See: gpufence queue -n '
        + request.namespace
      reason: Forbidden
    # It may have been granted a model, whose labels are about to be added.
    - expression: >-
        oldObject.spec.?schedulingGates.orValue([]).map(g, g.name) != ['{{ $gate }}']
        || object.spec.?nodeSelector.orValue({}) == oldObject.spec.?nodeSelector.orValue({})
      message: "the nodeSelector of a pod that waits for GPU quota cannot change: create the pod again instead"
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpufence-gate
  labels:
    {{- include "gpufence.labels" (list . "webhook") | nindent 4 }}
spec:
  policyName: gpufence-gate
  validationActions: {{ $actions }}

{{- $creator := include "gpufence.creatorAnnotation" . -}}
{{- $labels := include "gpufence.labels" (list . "webhook") -}}
{{- /* These outlast the release, so they must not be in the way of one under another name. */ -}}
{{- $release := printf "%s/%s" .Release.Namespace .Release.Name | sha256sum | trunc 6 -}}
{{- range $kind, $group := dict "Deployment" "apps" "StatefulSet" "apps" "ReplicaSet" "apps" "ReplicationController" "" }}
{{- $name := printf "gpufence-scale-%ss-%s" (lower $kind) $release }}
---
# What gpufence-creator does for edits, for `kubectl scale`. A Scale says nothing of its workload, so the API server
# tries this with each workload of the namespace as its parameter.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- $labels | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  # It can fail only while the API server fills its cache of the parameters, which must not stop every autoscaler.
  failurePolicy: Ignore
  paramKind: {apiVersion: {{ trimPrefix "/" (print $group "/v1") }}, kind: {{ $kind }}}
  matchConstraints:
    {{- include "gpufence.namespaceSelector" $ | nindent 4 }}
    resourceRules:
      - {apiGroups: [{{ quote $group }}], apiVersions: [v1], resources: [{{ lower $kind }}s/scale], operations: [UPDATE]}
  matchConditions:
    - name: its-own-workload
      expression: params.metadata.uid == oldObject.metadata.uid
  variables:
    - name: creator
      expression: params.metadata.?annotations[?'{{ $creator }}']
    - name: isRecordedOrNeedsNoRecord
      expression: >-
        !variables.creator.hasValue() || request.dryRun || request.userInfo.username in {{ toJson $.Values.trustedCreators }}
        || !({{ include "gpufence.cel.scalesUp" $ }})
        || !({{ include "gpufence.cel.isNoAutoscaler" $ | indent 10 | trim }})
        || {{ include "gpufence.cel.hasTheirScaleUp" (list "params" "object.spec.replicas") | indent 8 | trim }}
  validations:
    - expression: variables.isRecordedOrNeedsNoRecord || variables.creator.value() == request.userInfo.username
      messageExpression: >-
        'whoever scales up a GPU workload answers for it. gpufence cannot record that just now: try again, or first '
        + 'set the annotation {{ $creator }} to ' + request.userInfo.username
      reason: Forbidden
    - expression: >-
        request.dryRun || !({{ include "gpufence.cel.resizes" $ }})
        || !{{ include "gpufence.cel.carriesOutAnothers" (list "params" "object.?spec.?replicas.orValue(0)") | indent 8 | trim }}
      message: {{ include "gpufence.failedScaleMessage" $ | quote }}
      reason: Forbidden
    {{- if eq $kind "Deployment" }}
    - expression: >-
        variables.isRecordedOrNeedsNoRecord || {{ include "gpufence.cel.isSoleCreator" "params" }}
        || ({{ include "gpufence.cel.isAtRest" "params" | indent 10 | trim }})
      messageExpression: >-
        {{- include "gpufence.cel.rolloutMessage" $ | nindent 8 }}
      reason: Forbidden
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  policyName: {{ $name }}
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  validationActions: {{ ternary "[Warn, Audit]" "[Deny]" (eq $.Values.mode "Audit") }}
---
# Matches nothing. When a policy loses its last binding, the API server stops its cache of the parameters until it is
# restarted, and a later installation would be judged by that old cache.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}-idle
  labels:
    {{- $labels | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  policyName: {{ $name }}
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  matchResources:
    excludeResourceRules: [{apiGroups: ["*"], apiVersions: ["*"], resources: ["*/*"], operations: ["*"]}]
  validationActions: [Audit]
{{- end }}

{{/* CEL that keeps the API server from calling the webhook for anything that does not concern it. */}}

{{/* Of the resource named k. */}}
{{- define "gpufence.cel.isGpu" -}}
(k in {{ toJson .Values.shareableResources }}
{{- range .Values.sizedResources }} || k.matches({{ printf "^(?:%s)$" . | toJson }}){{ end -}}
)
{{- end -}}

{{/* Whether the map `amounts` has any GPU. A quantity of zero always arrives as "0". */}}
{{- define "gpufence.cel.hasGpu" -}}
amounts.exists(k, {{ include "gpufence.cel.isGpu" . }} && string(amounts[k]) != '0')
{{- end -}}

{{/* Of container c. */}}
{{- define "gpufence.cel.asksForGpu" -}}
[c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(amounts, {{ include "gpufence.cel.hasGpu" . }})
{{- end -}}

{{- define "gpufence.cel.setsDevices" -}}
c.?env.orValue([]).exists(e, e.?name.orValue('') == '{{ include "gpufence.devicesVariable" $ }}'
  && (has(e.valueFrom) || !(e.?value.orValue('') in {{ include "gpufence.noDevices" $ }})))
{{- end -}}

{{/* Takes the path of an object, in optional syntax. */}}
{{- define "gpufence.cel.carriesOurKeys" -}}
[{{ . }}.?metadata.?labels.orValue({}), {{ . }}.?metadata.?annotations.orValue({})].exists(keys,
  keys.exists(k, k.contains('{{ include "gpufence.keyPrefix" $ }}')))
{{- end -}}

{{- define "gpufence.cel.changesOurKeys" -}}
[[object.metadata.?labels.orValue({}), oldObject.metadata.?labels.orValue({})],
  [object.metadata.?annotations.orValue({}), oldObject.metadata.?annotations.orValue({})]].exists(both,
  both.exists(keys, keys.exists(k, k.contains('{{ include "gpufence.keyPrefix" $ }}') && both[0][?k] != both[1][?k])))
{{- end -}}

{{/* Takes the path of a pod or template. */}}
{{- define "gpufence.cel.asksAnotherScheduler" -}}
{{ . }}.?metadata.?annotations.orValue({}).exists(k, k in {{ include "gpufence.otherSchedulersAnnotations" $ }})
|| {{ . }}.?spec.?containers.orValue([]).exists(c,
  c.?resources.?limits.orValue({}).exists(k, k in {{ include "gpufence.otherSchedulersResources" $ }}))
{{- end -}}

{{/* Takes (list $ path), the path of a pod or template. */}}
{{- define "gpufence.cel.concernsUs" -}}
{{- $pod := last . -}}
({{ $pod }}.?spec.?containers.orValue([]) + {{ $pod }}.?spec.?initContainers.orValue([])).exists(c,
  {{ include "gpufence.cel.asksForGpu" (first .) | indent 2 | trim }}
  || {{ include "gpufence.cel.setsDevices" . | indent 2 | trim }})
|| {{ include "gpufence.cel.carriesOurKeys" $pod }}
{{- end -}}

{{/* The opposite of scales_for_others in gpufence.admission.users, but for trusted creators. */}}
{{- define "gpufence.cel.isNoAutoscaler" -}}
request.userInfo.username.startsWith('system:serviceaccount:' + request.namespace + ':')
|| !request.userInfo.username.matches('^system:(serviceaccount:|kube-controller-manager$)')
{{- end -}}

{{- define "gpufence.podRules" -}}
timeoutSeconds: {{ .Values.webhook.timeoutSeconds }}
{{ include "gpufence.namespaceSelector" . }}
rules:
  - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
{{- end -}}

{{- define "gpufence.podConditions" -}}
matchConditions:
  - name: gpu-or-guarded
    # The label first, so that no padding can take a second call over CEL's budget, which would skip it.
    expression: >-
      object.metadata.?labels[?'{{ include "gpufence.ticketLabel" . }}'].hasValue()
      || {{ include "gpufence.cel.concernsUs" (list . "object") | indent 6 | trim }}
{{- end -}}

{{- define "gpufence.ephemeralRules" -}}
timeoutSeconds: {{ .Values.webhook.timeoutSeconds }}
{{ include "gpufence.namespaceSelector" . }}
rules:
  - {apiGroups: [""], apiVersions: [v1], resources: [pods/ephemeralcontainers], operations: [UPDATE]}
matchConditions:
  - name: sets-devices
    expression: >-
      object.spec.?ephemeralContainers.orValue([]).exists(c,
        {{- include "gpufence.cel.setsDevices" . | nindent 8 }})
{{- end -}}

{{/* Takes (list $ path), the path of a built-in workload. */}}
{{- define "gpufence.cel.isOurWorkload" -}}
{{- $workload := last . -}}
[has({{ $workload }}.spec.jobTemplate) ? {{ $workload }}.spec.jobTemplate.?spec.?template.orValue({})
  : {{ $workload }}.spec.?template.orValue({})].exists(pod,
  {{- include "gpufence.cel.concernsUs" (list (first .) "pod") | nindent 2 }}
  || {{ include "gpufence.cel.asksAnotherScheduler" "pod" | indent 2 | trim }}
  || pod.?spec.?resourceClaims.hasValue())
|| {{ include "gpufence.cel.carriesOurKeys" $workload }}
{{- end -}}

{{/* Fails open, so that a workload can be scaled down or deleted while the webhook is down. */}}
{{- define "gpufence.workloadRules" -}}
failurePolicy: Ignore
timeoutSeconds: 5
{{ include "gpufence.namespaceSelector" . }}
rules:
  {{- include "gpufence.workloadResources" . | nindent 2 }}
matchConditions:
  - name: not-our-own-record
    expression: request.userInfo.username != '{{ include "gpufence.webhookAccount" . }}'
  - name: gpu-or-guarded
    expression: >-
      {{- include "gpufence.cel.isOurWorkload" (list . "object") | nindent 6 }}
  - name: changed
    expression: >-
      oldObject == null || object.spec != oldObject.spec
      || object.metadata.?annotations.orValue({}) != oldObject.metadata.?annotations.orValue({})
{{- end -}}

{{/* A claim without requests has null for them. */}}
{{- define "gpufence.cel.claimsOurGpus" -}}
[object.spec.?spec.orValue(object.spec)].exists(claim, {{ include "gpufence.gpuClasses" $ }}.exists(class,
  claim.?resourceClassName.orValue('') == class
  || [claim.?devices.?requests.orValue([])].exists(requests, requests != null && requests.exists(r,
    ([r, r.?exactly.orValue({})] + r.?firstAvailable.orValue([])).exists(option,
      option.?deviceClassName.orValue('') == class)))))
{{- end -}}

{{- define "gpufence.claimRules" -}}
timeoutSeconds: {{ .Values.webhook.timeoutSeconds }}
{{ include "gpufence.namespaceSelector" . }}
rules:
  - apiGroups: [resource.k8s.io]
    apiVersions: ["*"]
    resources: [resourceclaims, resourceclaimtemplates]
    operations: [CREATE]
matchConditions:
  - name: not-our-own-template
    expression: request.userInfo.username != '{{ include "gpufence.webhookAccount" . }}'
  - name: nvidia-class
    expression: >-
      {{- include "gpufence.cel.claimsOurGpus" . | nindent 6 }}
{{- end -}}

{{/* A claim that was not charged at its creation must have been paid for by the time a pod gets its devices. */}}
{{- define "gpufence.allocationRules" -}}
timeoutSeconds: {{ .Values.webhook.timeoutSeconds }}
{{ include "gpufence.namespaceSelector" . }}
objectSelector:
  matchExpressions: [{key: {{ include "gpufence.meteringLabel" . }}, operator: Exists}]
rules:
  - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceclaims/status], operations: [UPDATE]}
matchConditions:
  - name: allocated-or-joined
    expression: >-
      object.?status.?allocation.hasValue() && (!oldObject.?status.?allocation.hasValue()
        || !sets.contains(oldObject.status.?reservedFor.orValue([]).map(consumer, string(consumer.uid)),
          object.status.?reservedFor.orValue([]).map(consumer, string(consumer.uid))))
  - name: not-for-its-own-pod
    expression: >-
      object.?status.?reservedFor.orValue([]).map(consumer, consumer.uid)
      != [oldObject.metadata.?annotations[?'{{ include "gpufence.podUidAnnotation" . }}'].orValue('')]
{{- end -}}

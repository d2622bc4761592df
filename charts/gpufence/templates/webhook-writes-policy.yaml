{{- $labels := include "gpufence.labels" (list . "webhook") -}}
{{- $isWebhook := printf "request.userInfo.username == '%s'" (include "gpufence.webhookAccount" .) -}}
# RBAC cannot grant a single field. These confine the webhook's rights to the fields that it needs.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpufence-own-paths
  labels:
    {{- $labels | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [admissionregistration.k8s.io]
        apiVersions: [v1]
        resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
        resourceNames: [gpufence]
        operations: [UPDATE]
  matchConditions:
    - {name: the-webhook, expression: {{ quote $isWebhook }}}
  variables:
    - {name: before, expression: dyn(oldObject)}
    - {name: after, expression: dyn(object)}
  validations:
    - expression: >-
        [variables.before, variables.after].all(side, side.metadata.all(k, k in ['generation', 'managedFields']
          || variables.before.metadata[?k] == variables.after.metadata[?k]))
        && variables.before.?webhooks.orValue([]).map(w, w.name) == variables.after.?webhooks.orValue([]).map(w, w.name)
        && variables.before.?webhooks.orValue([]).all(a, variables.after.webhooks.all(b, a.name != b.name || (
          [a, b].all(side, side.all(k, k == 'clientConfig' || a[?k] == b[?k]))
          && a.clientConfig.?caBundle == b.clientConfig.?caBundle
          && ['namespace', 'name', 'port'].all(k, a.clientConfig.?service[?k] == b.clientConfig.?service[?k])
          && url(a.clientConfig.?url.orValue('/')).getHost() == url(b.clientConfig.?url.orValue('/')).getHost())))
      message: gpufence may change only the paths of its webhooks
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpufence-own-workload-keys
  labels:
    {{- $labels | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      {{- include "gpufence.workloadResources" . | nindent 6 }}
  matchConditions:
    - {name: the-webhook, expression: {{ quote $isWebhook }}}
  variables:
    - {name: before, expression: dyn(oldObject)}
    - {name: after, expression: dyn(object)}
  validations:
    - expression: >-
        variables.before.spec == variables.after.spec
        && [variables.before, variables.after].all(side,
          side.metadata.all(k, k in ['annotations', 'generation', 'managedFields']
            || variables.before.metadata[?k] == variables.after.metadata[?k])
          && side.metadata.?annotations.orValue({}).all(k,
            k in ['{{ include "gpufence.creatorAnnotation" $ }}', '{{ include "gpufence.soleCreatorAnnotation" $ }}', '{{ include "gpufence.scaleUpAnnotation" $ }}']
            || variables.before.metadata.?annotations[?k] == variables.after.metadata.?annotations[?k]))
      message: gpufence may change only the annotations of a workload that record who answers for it
      reason: Forbidden
---
{{- $gate := include "gpufence.quotaGate" . }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpufence-own-gate
  labels:
    {{- $labels | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/status], operations: [UPDATE]}
  matchConditions:
    - {name: the-webhook, expression: {{ quote $isWebhook }}}
  variables:
    - {name: before, expression: dyn(oldObject)}
    - {name: after, expression: dyn(object)}
  validations:
    - expression: >-
        [variables.before, variables.after].all(side,
          side.metadata.all(k, k in ['annotations', 'labels', 'generation', 'managedFields']
            || variables.before.metadata[?k] == variables.after.metadata[?k])
          && side.metadata.?labels.orValue({}).all(k,
            k in ['{{ include "gpufence.lenderLabel" $ }}', '{{ include "gpufence.modelLabel" $ }}']
            || variables.before.metadata.?labels[?k] == variables.after.metadata.?labels[?k])
          && side.metadata.?annotations.orValue({}).all(k,
            k in ['{{ include "gpufence.releasedAtAnnotation" $ }}', '{{ include "gpufence.preemptedAtAnnotation" $ }}']
            || variables.before.metadata.?annotations[?k] == variables.after.metadata.?annotations[?k]))
      message: gpufence may change no label or annotation of a pod but its records of a release, loan, model or preemption
      reason: Forbidden
    - expression: >-
        [variables.before, variables.after].all(side,
          side.spec.all(k, k in ['schedulingGates', 'nodeSelector']
            || variables.before.spec[?k] == variables.after.spec[?k]))
        && variables.before.spec.?schedulingGates.orValue([]).all(g,
          g.name == '{{ $gate }}' || g in variables.after.spec.?schedulingGates.orValue([]))
      message: gpufence may change nothing in a pod's spec but its own gate, and the nodeSelector of a gated pod
      reason: Forbidden
    - expression: >-
        request.?subResource.orValue('') != 'status'
        || variables.before.spec.?schedulingGates.orValue([]).exists(g, g.name == '{{ $gate }}')
        && [variables.before, variables.after].all(side,
          side.status.all(k, k == 'conditions' || variables.before.status[?k] == variables.after.status[?k]))
        && [[variables.before, variables.after].map(side, side.status.?conditions.orValue([]))].all(lists,
          size(lists[0]) == size(lists[1]) && lists[0].all(a, lists[1].exists(b, a == b
            || a.type == 'PodScheduled' && [a, b].all(side, side.all(k, k == 'message' || a[?k] == b[?k])))))
      message: gpufence may change only the PodScheduled message of a pod, and only while its gate holds it
      reason: Forbidden
{{- range list "gpufence-own-paths" "gpufence-own-workload-keys" "gpufence-own-gate" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ . }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  policyName: {{ . }}
  validationActions: [Deny]
{{- end }}

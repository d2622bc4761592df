{{- $labels := include "gpufence.labels" (list . "webhook") -}}
{{- $isWebhook := printf "request.userInfo.username == '%s'" (include "gpufence.webhookAccount" .) -}}
# RBAC cannot grant a single field. These two confine the webhook's rights to the fields that it needs.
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
          && side.metadata.?annotations.orValue({}).all(k, k == '{{ include "gpufence.creatorAnnotation" $ }}'
            || variables.before.metadata.?annotations[?k] == variables.after.metadata.?annotations[?k]))
      message: gpufence may change only the annotation {{ include "gpufence.creatorAnnotation" $ }} of a workload
      reason: Forbidden
{{- range list "gpufence-own-paths" "gpufence-own-workload-keys" }}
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

{{- $labels := include "gpufence.labels" (list . "webhook") -}}
{{- $metering := include "gpufence.meteringLabel" . -}}
{{- $prefix := include "gpufence.templatePrefix" . -}}
# Keeps a GPU claim's charge from being edited away. On a cluster without resource.k8s.io/v1, both match nothing.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpufence-claim-keys
  labels:
    {{- $labels | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    {{- include "gpufence.namespaceSelector" . | nindent 4 }}
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceclaims], operations: [UPDATE, DELETE]}
  matchConditions:
    - name: nvidia-class
      expression: >-
        {{- include "gpufence.cel.claimsOurGpus" . | replace "object.spec.?spec.orValue(object.spec)" "dyn(oldObject).spec" | nindent 8 }}
  variables:
    - {name: before, expression: dyn(oldObject).metadata}
    - {name: after, expression: "dyn(object == null ? oldObject : object).metadata"}
    # The scheduler, Kubernetes' controllers and cluster admins.
    - name: trusted
      expression: >-
        request.userInfo.username.startsWith('system:serviceaccount:kube-system:')
        || request.userInfo.username == 'system:kube-controller-manager'
        || authorizer.group('resource.k8s.io').resource('resourceclaims').subresource('status')
          .namespace(request.namespace).check('update').allowed()
  validations:
    - expression: >-
        variables.before.?labels[?'{{ $metering }}'] == variables.after.?labels[?'{{ $metering }}']
        && ['{{ include "gpufence.userAnnotation" $ }}', '{{ include "gpufence.podUidAnnotation" $ }}'].all(k,
          variables.before.?annotations[?k] == variables.after.?annotations[?k])
      message: gpufence's label and annotations on a claim decide who is charged for it, so they cannot change
      reason: Forbidden
    - expression: >-
        [variables.before, variables.after].map(side,
          'resource.kubernetes.io/delete-protection' in side.?finalizers.orValue([])) != [true, false]
        || variables.trusted
      message: this finalizer keeps a GPU claim, and its charge, for as long as a pod uses it
      reason: Forbidden
    # Otherwise its pod would be given a second claim, while another pod kept the first.
    - expression: >-
        variables.before.?labels[?'{{ $metering }}'].orValue('') != 'with-pod'
        || !variables.before.?ownerReferences.hasValue()
        || (object != null && variables.before.?ownerReferences == variables.after.?ownerReferences)
        || variables.trusted
      message: this claim is charged with its pod, and goes when that pod does
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpufence-claim-templates
  labels:
    {{- $labels | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        resources: [resourceclaimtemplates]
        operations: [CREATE, UPDATE, DELETE]
  variables:
    - {name: byWebhook, expression: "request.userInfo.username == '{{ include "gpufence.webhookAccount" . }}'"}
    - name: ours
      expression: "dyn(object == null ? oldObject : object).metadata.?name.orValue('').startsWith('{{ $prefix }}')"
  validations:
    - expression: variables.ours == variables.byWebhook || (request.operation == 'DELETE' && !variables.byWebhook)
      message: gpufence keeps the claim templates whose names begin with {{ $prefix }}, and no others
      reason: Forbidden
{{- range list "gpufence-claim-keys" "gpufence-claim-templates" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ . }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  policyName: {{ . }}
  validationActions: {{ ternary "[Warn, Audit]" "[Deny]" (and (eq $.Values.mode "Audit") (eq . "gpufence-claim-keys")) }}
{{- end }}

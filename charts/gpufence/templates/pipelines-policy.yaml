{{- if .Values.pipelines.enabled -}}
{{- $labels := include "gpufence.labels" (list . "pipelines") -}}
{{- $prepare := include "gpufence.prepareAnnotation" . -}}
{{- $rule := "{apiGroups: [gpufence.dev], apiVersions: [v1alpha1], resources: [gpupipelines], operations: [CREATE, UPDATE]}" -}}
# The controller may scale any workload, so whoever directs it must be able to scale each target too.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpufence-pipeline-rights
  labels:
    {{- $labels | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules: [{{ $rule }}]
  matchConditions:
    - name: directs-the-controller
      expression: >-
        oldObject == null || object.spec != oldObject.spec
        || object.metadata.?annotations[?'{{ $prepare }}'] != oldObject.metadata.?annotations[?'{{ $prepare }}']
  validations:
    # One each, since a single expression may cost only two such checks.
    {{- range until 20 }}
    - expression: >-
        size(object.spec.services) <= {{ . }} || [object.spec.services[{{ . }}].target].all(target,
          authorizer.group('apps').resource(target.kind == 'Deployment' ? 'deployments' : 'statefulsets')
          .subresource('scale').namespace(request.namespace).name(target.name).check('patch').allowed())
      messageExpression: "'you may not scale ' + object.spec.services[{{ . }}].target.name + ', so neither may your pipeline'"
      reason: Forbidden
    {{- end }}
    - expression: size(object.spec.services) <= 20
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpufence-pipeline-rights
  labels:
    {{- $labels | nindent 4 }}
spec:
  policyName: gpufence-pipeline-rights
  validationActions: [Deny]
---
# Evaluated against each pipeline of the namespace. It may fail open: the controller gives a target to the oldest.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpufence-pipeline-targets
  labels:
    {{- $labels | nindent 4 }}
spec:
  failurePolicy: Ignore
  paramKind: {apiVersion: gpufence.dev/v1alpha1, kind: GPUPipeline}
  matchConstraints:
    resourceRules: [{{ $rule }}]
  validations:
    - expression: >-
        params.metadata.name == object.metadata.name || object.spec.services.all(own,
          !params.spec.services.exists(other, other.target == own.target)
          || (oldObject != null && oldObject.spec.services.exists(old, old.target == own.target)))
      messageExpression: "'a target of this pipeline already belongs to pipeline ' + params.metadata.name"
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpufence-pipeline-targets
  labels:
    {{- $labels | nindent 4 }}
spec:
  policyName: gpufence-pipeline-targets
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  validationActions: [Deny]
{{- end }}

{{- $account := printf "system:serviceaccount:%s:%s" .Release.Namespace (include "gpufence.name" .) -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpufence-node-keys
  labels:
    {{- include "gpufence.labels" (list . "agent") | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes, nodes/status], operations: [UPDATE]}
  matchConditions:
    - name: our-accounts
      expression: request.userInfo.username in ['{{ $account }}-agent', '{{ $account }}-webhook']
  variables:
    - name: before
      expression: dyn(oldObject)
    - name: after
      expression: dyn(object)
  validations:
    - expression: >-
        request.userInfo.username != '{{ $account }}-agent'
        || request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]
      message: a gpufence agent may write only to the Node that its pod runs on
      reason: Forbidden
    {{- range list "labels" "annotations" }}
    - expression: >-
        [[object.metadata.?{{ . }}.orValue({}), oldObject.metadata.?{{ . }}.orValue({})]].all(pair,
          pair.all(side, side.all(k, k.startsWith('{{ include "gpufence.keyPrefix" $ }}') || pair[0][?k] == pair[1][?k])))
      message: gpufence may change only {{ . }} that begin with gpufence.dev/
      reason: Forbidden
    {{- end }}
    # Field by field, so that those of later Kubernetes releases are covered too.
    - expression: >-
        [variables.before, variables.after].all(node,
          node.metadata.all(k, k in ['labels', 'annotations', 'managedFields']
            || variables.before.metadata[?k] == variables.after.metadata[?k])
          && node.status.all(k, k == 'conditions' || variables.before.status[?k] == variables.after.status[?k]))
        && variables.before.?spec == variables.after.?spec
        && [variables.before.status.?conditions.orValue([]).filter(c, c.type != '{{ include "gpufence.healthCondition" $ }}')].all(theirs,
          variables.after.status.?conditions.orValue([]).filter(c, c.type != '{{ include "gpufence.healthCondition" $ }}') == theirs)
      message: gpufence may change only its own keys and the GPUHealthy condition
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpufence-node-keys
  labels:
    {{- include "gpufence.labels" (list . "agent") | nindent 4 }}
spec:
  policyName: gpufence-node-keys
  validationActions: [Deny]

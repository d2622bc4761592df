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
    # Each of these is a pair: before the edit, and after. The rules are those of gpufence.admission.edits.
    - name: specs
      expression: "[variables.before, variables.after].map(w, w.?spec.orValue({}))"
    - name: jobs
      expression: variables.specs.map(spec, spec.?jobTemplate.?spec.orValue(spec))
    - name: pods
      expression: variables.jobs.map(job, job.?template.?spec.orValue({}))
    - name: annotations
      expression: variables.jobs.map(job, job.?template.?metadata.?annotations.orValue({}))
    - name: containers
      expression: variables.pods.map(pod, pod.?initContainers.orValue([]) + pod.?containers.orValue([]))
    - name: work
      expression: >-
        variables.containers.map(containers, containers.map(c,
          ['name', 'image', 'command', 'args', 'workingDir', 'env', 'envFrom', 'volumeMounts', 'volumeDevices',
            'securityContext', 'restartPolicy', 'restartPolicyRules', 'resizePolicy', 'lifecycle', 'startupProbe',
            'readinessProbe', 'livenessProbe', 'ports', 'imagePullPolicy', 'stdin', 'stdinOnce', 'tty',
            'terminationMessagePath', 'terminationMessagePolicy']
          .map(k, c[?k].orValue(''))))
    - name: gpus
      expression: >-
        variables.containers.map(containers, containers.map(c,
          [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].map(amounts,
            amounts.map(k, {{ include "gpufence.cel.isGpu" . }}, [string(c.name), string(k), string(amounts[k])])))
          .map(both, both[0] + both[1]).filter(asks, size(asks) > 0))
    - name: podCounts
      expression: >-
        variables.jobs.map(job, [job.?replicas.orValue(job.?parallelism.orValue(1))].map(count,
          job.?completions.orValue(0) > 0 && job.completions < count ? job.completions : count)[0])
    - name: surges
      expression: >-
        variables.specs.map(spec, spec.?strategy.orValue(spec.?updateStrategy.orValue({})))
        .map(strategy, strategy.?type.orValue('') != 'RollingUpdate' ? 0
          : int(string(strategy.?rollingUpdate.?maxSurge.orValue(0)).replace('%', '')))
    - name: changesTheWork
      expression: >-
        variables.work[0] != variables.work[1] || variables.pods.exists(pod, pod.exists(k,
          !(k in {{ include "gpufence.placementFields" $ }} + ['initContainers', 'containers'])
          && variables.pods[0][?k] != variables.pods[1][?k]))
    - name: raisesACount
      expression: >-
        variables.gpus[1].exists(asks, !(asks in variables.gpus[0]) && asks.exists(ask, ask[2] != '0'
          && !variables.gpus[0].exists(asked, asked.exists(had,
            had[0] == ask[0] && had[1] == ask[1] && !quantity(ask[2]).isGreaterThan(quantity(had[2]))))))
    - name: changedAnnotations
      expression: >-
        variables.annotations[0].filter(k, variables.annotations[0][?k] != variables.annotations[1][?k])
        + variables.annotations[1].filter(k, !(k in variables.annotations[0]))
    - name: raisesAnAnnotation
      expression: >-
        variables.changedAnnotations.exists(k, k.matches('{{ include "gpufence.amountAnnotations" $ }}')
          && [variables.annotations.map(each, string(each[?k].orValue('')))].exists(both,
            !isQuantity(both[0]) || !isQuantity(both[1]) || quantity(both[1]).isGreaterThan(quantity(both[0]))))
    - name: addsPods
      expression: >-
        variables.podCounts[1] > variables.podCounts[0] || variables.surges[1] > variables.surges[0]
        || variables.jobs[1].?completions.orValue(0) > variables.jobs[0].?completions.orValue(0)
        || (variables.podCounts[1] > 0 && variables.specs.map(spec, spec.?suspend.orValue(false)) == [true, false])
        || ['schedule', 'concurrencyPolicy'].exists(k, variables.specs[0][?k] != variables.specs[1][?k])
        || (request.kind.kind == 'DaemonSet'
          && {{ include "gpufence.placementFields" $ }}.exists(k, variables.pods[0][?k] != variables.pods[1][?k]))
    - name: changesAnnotations
      expression: >-
        variables.changedAnnotations.exists(k,
          k != '{{ include "gpufence.restartAnnotation" $ }}' && !k.contains('{{ include "gpufence.keyPrefix" $ | trimSuffix "/" }}'))
    - name: scaleUps
      expression: {{ printf "[variables.before, variables.after].map(w, %s)" (include "gpufence.cel.scaleUpOf" "w") | quote }}
    # An edit right after a scale has been carried out writes that down, and makes its person the creator.
    - name: settlesAScaleUp
      expression: >-
        variables.scaleUps.all(fields, size(fields) == 5) && variables.scaleUps[1][0] == 'done'
        && variables.scaleUps[0][0] == string(variables.podCounts[0]) && variables.scaleUps[0][2] == variables.before.metadata.uid
        && variables.scaleUps[0][4] == variables.creator.orValue('')
  validations:
    - expression: >-
        variables.creator.orValue(request.userInfo.username) == request.userInfo.username || variables.settlesAScaleUp
        || (variables.creator == variables.before.?metadata.?annotations[?'{{ $creator }}']
          && (variables.named[0] == variables.named[1] || !(variables.creator.value() in variables.trusted)))
      message: "the annotation {{ $creator }} records who created this workload, and cannot name someone else: remove it"
      reason: Forbidden
    - expression: >-
        variables.creator.or(variables.before.?metadata.?annotations[?'{{ $creator }}'])
          .orValue(request.userInfo.username) == request.userInfo.username
        || !(variables.changesTheWork || variables.raisesACount || variables.raisesAnAnnotation || (
          (variables.addsPods || variables.changesAnnotations)
          && ({{ include "gpufence.cel.isNoAutoscaler" . | indent 12 | trim }})))
      messageExpression: >-
        'whoever scales up a GPU workload, or changes what it runs, answers for it. gpufence cannot record that just '
        + 'now: try again, or also set the annotation {{ $creator }} to ' + request.userInfo.username
      reason: Forbidden
    # Only its newest ReplicaSet gets a Deployment's creator by itself, and none does if the edit makes a newer one.
    - expression: >-
        request.kind.kind != 'Deployment' || !variables.creator.hasValue()
        || !variables.before.?metadata.?annotations[?'{{ $creator }}'].hasValue() || !variables.addsPods
        || !({{ include "gpufence.cel.isNoAutoscaler" . | indent 10 | trim }})
        || {{ include "gpufence.cel.hasTheirScaleUp" (list "variables.after" "variables.podCounts[1]") | indent 8 | trim }}
        || {{ include "gpufence.cel.isSoleCreator" "variables.after" }}
        || ({{ include "gpufence.cel.isAtRest" "variables.before" | indent 10 | trim }}
          && (variables.creator == variables.before.metadata.?annotations[?'{{ $creator }}']
            || variables.specs[0].template == variables.specs[1].template))
      messageExpression: >-
        {{- include "gpufence.cel.rolloutMessage" . | nindent 8 }}
      reason: Forbidden
    # `kubectl rollout undo` brings back an old ReplicaSet's copy of it, which is no longer true.
    - expression: >-
        request.kind.kind != 'Deployment' || oldObject == null || !({{ include "gpufence.cel.isSoleCreator" "variables.after" }})
        || (variables.creator == variables.before.metadata.?annotations[?'{{ $creator }}']
          && ({{ include "gpufence.cel.isSoleCreator" "variables.before" }}
            || variables.specs[0].template == variables.specs[1].template
            || ({{ include "gpufence.cel.isAtRest" "variables.before" | indent 14 | trim }})))
      messageExpression: >-
        'a ReplicaSet of a colleague may be in use, and gpufence cannot check that just now: try again. Or first set '
        + '{{ $creator }} to ' + request.userInfo.username + ' and remove {{ include "gpufence.soleCreatorAnnotation" . }}, and '
        + 'once all those in use are yours, set that to your name too'
      reason: Forbidden
    # The webhook writes it into an edit in the editor's name, and only where they become the creator.
    - expression: >-
        size(variables.scaleUps[1]) < 5 || variables.scaleUps[1] == variables.scaleUps[0]
        || (variables.scaleUps[1][4] == request.userInfo.username && variables.creator.orValue('') == request.userInfo.username)
        || (variables.settlesAScaleUp && [1, 2, 3, 4].all(field, variables.scaleUps[0][field] == variables.scaleUps[1][field]))
      message: "the annotation {{ include "gpufence.scaleUpAnnotation" . }} is gpufence's to write: remove it"
      reason: Forbidden
    - expression: >-
        variables.podCounts[1] == variables.podCounts[0]
        || !{{ include "gpufence.cel.carriesOutAnothers" (list "variables.after" "variables.podCounts[1]") | indent 8 | trim }}
      message: {{ include "gpufence.failedScaleMessage" . | quote }}
      reason: Forbidden
    # Otherwise it could be settled afterwards, with work that its person never saw.
    - expression: >-
        size(variables.scaleUps[1]) < 5 || variables.scaleUps[1][2] != variables.after.metadata.?uid.orValue('')
        || variables.scaleUps[1][4] == request.userInfo.username || variables.settlesAScaleUp
        || (variables.creator == variables.before.metadata.?annotations[?'{{ $creator }}']
          && (variables.scaleUps[1][0] == 'done' || variables.specs[0].?template == variables.specs[1].?template))
      message: "gpufence cannot settle someone else's scale just now: try again, or remove the annotation {{ include "gpufence.scaleUpAnnotation" . }}"
      reason: Forbidden
    # Kubernetes would change what it runs in its own name, and bring back an old creator.
    - expression: >-
        request.kind.kind != 'Deployment' || !variables.creator.hasValue()
        || [[variables.before, variables.after].map(w, w.?metadata.?annotations[?'deprecated.deployment.rollback.to'].orValue(''))]
          .all(both, both[1] in ['', both[0]])
      message: "a GPU Deployment cannot be rolled back by an annotation: use kubectl rollout undo"
      reason: Forbidden
    # The webhook would put it back.
    - expression: >-
        variables.creator.hasValue()
        || variables.before.?metadata.?annotations[?'{{ $creator }}'].orValue(request.userInfo.username)
          == request.userInfo.username
        || !({{ include "gpufence.cel.isOurWorkload" (list . "variables.after") | indent 10 | trim }})
      message: "gpufence cannot restore this workload's creator just now: try again, or keep the annotation {{ $creator }}"
      reason: Forbidden
    # The webhook's own condition, whose result does not matter here. If padding takes it over CEL's budget, the API
    # server skips the webhook, but fails this.
    - expression: >-
        variables.creator.orValue('') == request.userInfo.username
        || (variables.after.spec == variables.before.?spec.orValue({})
          && variables.after.metadata.?annotations == variables.before.?metadata.?annotations)
        || size([{{ include "gpufence.cel.isOurWorkload" (list . "variables.after") | indent 10 | trim }}]) == 1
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

{{- $ticket := include "gpufence.ticketLabel" . -}}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: gpufence
  labels:
    {{- include "gpufence.labels" (list . "webhook") | nindent 4 }}
  annotations:
    {{- include "gpufence.webhookAnnotations" . | nindent 4 }}
webhooks:
  {{- if ne .Values.mode "Audit" }}
  # Removes a ticket that an object brings, so that one which has a ticket later has been through mutation.
  - name: copies.gpufence.dev
    {{- include "gpufence.exposedWebhook" (list . "mutate") | nindent 4 }}
    {{- include "gpufence.podRules" . | nindent 4 }}
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        resources: [resourceclaims, resourceclaimtemplates]
        operations: [CREATE]
    failurePolicy: Fail
    sideEffects: None
    objectSelector:
      matchExpressions: [{key: {{ $ticket }}, operator: Exists}]
  {{- end }}

  # Fails open only so that no error quotes its path. unmutated-pods then refuses the pod. If only a second call
  # fails, validation refuses what later webhooks have undone, as it does where they have the last word.
  - name: pods.gpufence.dev
    {{- include "gpufence.webhook" (list . "mutate") | nindent 4 }}
    {{- include "gpufence.podRules" . | nindent 4 }}
    {{- include "gpufence.podConditions" . | nindent 4 }}
    failurePolicy: Ignore
    sideEffects: None
    # A later webhook may add a GPU container.
    reinvocationPolicy: IfNeeded
  {{- if ne .Values.mode "Audit" }}

  # Called only if the webhook above has failed, and so left no ticket.
  - name: unmutated-pods.gpufence.dev
    {{- include "gpufence.exposedWebhook" (list . "mutate") | nindent 4 }}
    {{- include "gpufence.podRules" . | nindent 4 }}
    failurePolicy: Fail
    sideEffects: None
    objectSelector:
      matchExpressions: [{key: {{ $ticket }}, operator: DoesNotExist}]
    {{- include "gpufence.podConditions" . | nindent 4 }}
  {{- end }}

  # A pod's claims may be for GPUs. Fails open, since most are not, and an unrecorded claim is charged by itself.
  # A pod that asks another scheduler for a share comes this way too, only to be warned.
  - name: pods-with-claims.gpufence.dev
    {{- include "gpufence.webhook" (list . "mutate") | nindent 4 }}
    {{- include "gpufence.namespaceSelector" . | nindent 4 }}
    failurePolicy: Ignore
    timeoutSeconds: 5
    sideEffects: None
    reinvocationPolicy: IfNeeded
    objectSelector:
      matchExpressions: [{key: {{ include "gpufence.projectLabel" $ }}, operator: DoesNotExist}]
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    matchConditions:
      - name: has-claims-or-shares
        expression: >-
          object.spec.?resourceClaims.hasValue()
          || {{ include "gpufence.cel.asksAnotherScheduler" "object" | indent 10 | trim }}

  # Lets a manifest be applied again, and puts back our keys. It is called only for an update that would undo our work.
  - name: reapplied-pods.gpufence.dev
    {{- include "gpufence.webhook" (list . "mutate") | nindent 4 }}
    {{- include "gpufence.namespaceSelector" . | nindent 4 }}
    failurePolicy: Ignore
    timeoutSeconds: 5
    sideEffects: None
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE], scope: Namespaced}
    matchConditions:
      - name: not-the-webhook
        expression: request.userInfo.username != '{{ include "gpufence.webhookAccount" . }}'
      - name: undoes-our-work
        expression: >-
          ({{ include "gpufence.cel.concernsUs" (list . "oldObject") | indent 10 | trim }}) && (
          {{- include "gpufence.cel.changesOurKeys" . | nindent 10 }}
          || object.spec.?affinity != oldObject.spec.?affinity
          || oldObject.spec.?nodeSelector.orValue({}).exists(k, !object.spec.?nodeSelector[?k].hasValue())
          || size(object.spec.?schedulingGates.orValue([])) > size(oldObject.spec.?schedulingGates.orValue([]))
          || [[oldObject, object].map(pod, (pod.spec.containers + pod.spec.?initContainers.orValue([])).map(c,
            [dyn(c.?resources.orValue({})), dyn(c.?env.orValue([]))]))].exists(both, both[0] != both[1]))

  # The same of a claim's keys.
  - name: reapplied-claims.gpufence.dev
    {{- include "gpufence.webhook" (list . "mutate") | nindent 4 }}
    {{- include "gpufence.namespaceSelector" . | nindent 4 }}
    failurePolicy: Ignore
    timeoutSeconds: 5
    sideEffects: None
    rules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceclaims], operations: [UPDATE]}
    matchConditions:
      - name: undoes-our-work
        expression: >-
          {{- include "gpufence.cel.changesOurKeys" . | nindent 10 }}

  # Marks a claim with its user, and with how it is paid for.
  - name: claims.gpufence.dev
    {{- include "gpufence.webhook" (list . "mutate") | nindent 4 }}
    {{- include "gpufence.claimRules" . | nindent 4 }}
    failurePolicy: Ignore
    sideEffects: None
    reinvocationPolicy: IfNeeded
  {{- if ne .Values.mode "Audit" }}

  # As for pods.
  - name: unmutated-claims.gpufence.dev
    {{- include "gpufence.exposedWebhook" (list . "mutate") | nindent 4 }}
    {{- include "gpufence.claimRules" . | nindent 4 }}
    objectSelector:
      matchExpressions: [{key: {{ $ticket }}, operator: DoesNotExist}]
    failurePolicy: Fail
    sideEffects: None
  {{- end }}

  # Reserves the claim's quota, and gives the write a new ticket. The API server drops that before validation.
  - name: allocations.gpufence.dev
    {{- include "gpufence.webhook" (list . "mutate") | nindent 4 }}
    {{- include "gpufence.allocationRules" . | nindent 4 }}
    failurePolicy: Ignore
    sideEffects: NoneOnDryRun
  {{- if ne .Values.mode "Audit" }}

  # As for pods.
  - name: unmutated-allocations.gpufence.dev
    {{- include "gpufence.exposedWebhook" (list . "mutate") | nindent 4 }}
    {{- include "gpufence.allocationRules" . | nindent 4 }}
      - name: no-new-ticket
        expression: >-
          object.metadata.?annotations[?'{{ $ticket }}'].orValue('')
          in ['', oldObject.metadata.?annotations[?'{{ $ticket }}'].orValue('')]
    failurePolicy: Fail
    sideEffects: None
  {{- end }}

  # Records who scales a GPU workload up. A Scale does not say whether its workload has GPUs.
  # Other scales come here too, so that none is mistaken for a recorded one that has failed.
  # It changes no Scale, and is here so that it comes before the policies that look for its record.
  - name: scale.gpufence.dev
    {{- include "gpufence.webhook" (list . "mutate") | nindent 4 }}
    {{- include "gpufence.namespaceSelector" . | nindent 4 }}
    failurePolicy: Ignore
    timeoutSeconds: 5
    sideEffects: NoneOnDryRun
    rules:
      - apiGroups: [apps]
        apiVersions: [v1]
        resources: [deployments/scale, statefulsets/scale, replicasets/scale]
        operations: [UPDATE]
      - {apiGroups: [""], apiVersions: [v1], resources: [replicationcontrollers/scale], operations: [UPDATE]}
    matchConditions:
      - name: changed
        expression: {{ include "gpufence.cel.resizes" . }}

  # Records the creator, on the workload's own metadata. Its template is never changed.
  - name: workloads.gpufence.dev
    {{- include "gpufence.webhook" (list . "mutate") | nindent 4 }}
    {{- include "gpufence.workloadRules" . | nindent 4 }}
    sideEffects: NoneOnDryRun
    reinvocationPolicy: IfNeeded
  {{- if .Values.agent.enabled }}

  # Marks a node as pending from its first GPU until its agent has published. Called once for each new GPU node.
  - name: nodes.gpufence.dev
    {{- include "gpufence.webhook" (list . "mutate") | nindent 4 }}
    failurePolicy: Ignore
    timeoutSeconds: 2
    sideEffects: None
    objectSelector:
      matchExpressions: [{key: {{ include "gpufence.sharingLabel" $ }}, operator: DoesNotExist}]
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes/status], operations: [UPDATE]}
    matchConditions:
      - name: first-gpu
        expression: >-
          [oldObject, object].map(node, [node.?status.?allocatable.orValue({})].exists(amounts,
            {{- include "gpufence.cel.hasGpu" . | nindent 12 }})) == [false, true]
  {{- end }}

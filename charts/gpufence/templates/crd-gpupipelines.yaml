{{- /* Written by `make generate` from devtools/generate/crds.py. */ -}}
{{- if and .Values.crds.enabled .Values.pipelines.enabled -}}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpupipelines.gpufence.dev
  labels:
    {{- include "gpufence.labels" (list . "crds") | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: gpufence.dev
  scope: Namespaced
  names:
    kind: GPUPipeline
    plural: gpupipelines
    singular: gpupipeline
    shortNames:
    - gpupipe
    categories:
    - gpufence
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Wanted
      type: string
      jsonPath: .spec.phase
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Used
      type: string
      jsonPath: .status.memoryUsed
    - name: Budget
      type: string
      jsonPath: .spec.memoryBudget
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: GPU services that do not fit together, and take turns by phase and priority.
        properties:
          apiVersion:
            type: string
            description: The version of this schema.
          kind:
            type: string
            description: The kind of this object.
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 63
          spec:
            description: GPU services that do not fit together, and take turns by phase and priority.
            properties:
              memoryBudget:
                description: The GPU memory that its running services may take together, such as 22Gi.
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: write a quantity of at least 1Mi, such as 2Gi or 2048Mi (not 2GB, 2 Gi, 2gi or a bare
                    2048)
                  rule: string(self) == '0' || (string(self).matches('^(0|[0-9]{1,18}([.][0-9]{1,9})?([KMGT]i|[kMGT])|[0-9]{9,18})$')
                    && !quantity(string(self)).isLessThan(quantity('1Mi')))
              phase:
                pattern: ^[A-Za-z0-9][-_.A-Za-z0-9]{0,62}$
                x-kubernetes-int-or-string: true
                description: 'The wanted phase: a name or a number. Changing it starts a transition.'
              services:
                description: What it starts and stops.
                items:
                  description: One workload that takes turns with the others.
                  properties:
                    name:
                      description: What callers know this service as.
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    target:
                      description: The workload that runs it. No other pipeline may have the same.
                      properties:
                        kind:
                          description: What to scale.
                          enum:
                          - Deployment
                          - StatefulSet
                          type: string
                        name:
                          description: Its name, in the pipeline's namespace.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                          type: string
                      required:
                      - kind
                      - name
                      type: object
                    memory:
                      description: What all its replicas take of the budget. By default, what its pods would be
                        granted.
                      maxLength: 32
                      type: string
                      x-kubernetes-validations:
                      - message: write a quantity of at least 1Mi, such as 2Gi or 2048Mi (not 2GB, 2 Gi, 2gi or
                          a bare 2048)
                        rule: self == '0' || (self.matches('^(0|[0-9]{1,18}([.][0-9]{1,9})?([KMGT]i|[kMGT])|[0-9]{9,18})$')
                          && !quantity(self).isLessThan(quantity('1Mi')))
                    priority:
                      description: Lower ones are stopped first.
                      type: integer
                    phases:
                      description: The phases that need it, by name or number.
                      items:
                        pattern: ^[A-Za-z0-9][-_.A-Za-z0-9]{0,62}$
                        x-kubernetes-int-or-string: true
                      maxItems: 64
                      type: array
                    replicas:
                      description: How many pods it is started with.
                      maximum: 1000
                      minimum: 1
                      type: integer
                    startTimeout:
                      description: How long its pods may take to become ready. By default 120s.
                      maxLength: 32
                      type: string
                      x-kubernetes-validations:
                      - message: write a duration in h, m and s, such as 90s, 1h30m or 24h
                        rule: self.matches('^(0|([0-9]{1,6}[hms]){1,3})$')
                    warmup:
                      description: How long they must then have been ready.
                      maxLength: 32
                      type: string
                      x-kubernetes-validations:
                      - message: write a duration in h, m and s, such as 90s, 1h30m or 24h
                        rule: self.matches('^(0|([0-9]{1,6}[hms]){1,3})$')
                  required:
                  - name
                  - target
                  type: object
                maxItems: 20
                minItems: 1
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
                x-kubernetes-validations:
                - message: two services cannot have one target
                  rule: self.all(a, self.exists_one(b, a.target == b.target))
            required:
            - memoryBudget
            - services
            type: object
          status:
            description: Written by gpufence.
            properties:
              observedGeneration:
                description: The generation of the spec that this status is about.
                type: integer
              conditions:
                description: Ready, while the wanted phase's services are. Otherwise its reason is Preparing, or
                  names the failure.
                items:
                  properties:
                    type:
                      type: string
                    status:
                      type: string
                    reason:
                      type: string
                    message:
                      type: string
                    lastTransitionTime:
                      format: date-time
                      type: string
                    observedGeneration:
                      type: integer
                  required:
                  - type
                  - status
                  type: object
                type: array
              phase:
                description: The phase that was reached last.
                type: string
              memoryUsed:
                description: What the running services take of the budget.
                type: string
              workingAt:
                description: Renewed every 10 s during a transition, which shows that the controller is alive.
                type: string
              observedRequest:
                description: The last value of the annotation gpufence.dev/prepare that was acted on.
                type: string
              transition:
                description: The transition under way, which a restarted controller finishes.
                properties:
                  phase:
                    description: The phase that it prepares.
                    type: string
                  service:
                    description: Or the one service that it ensures.
                    type: string
                  force:
                    description: Whether it may stop held services.
                    type: boolean
                type: object
              services:
                description: Each service as it is now.
                items:
                  description: One service.
                  properties:
                    name:
                      description: Its name.
                      type: string
                    state:
                      description: Missing, Stopped, Starting, WarmingUp, Ready or Stopping.
                      type: string
                    readyReplicas:
                      description: Its ready pods.
                      type: integer
                    memory:
                      description: What it takes of the budget when it runs.
                      type: string
                    heldBy:
                      description: Who is using it.
                      items:
                        type: string
                      type: array
                  type: object
                type: array
            type: object
        required:
        - spec
{{- end }}

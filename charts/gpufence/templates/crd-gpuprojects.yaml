{{- /* Written by `make generate` from devtools/generate/crds.py. */ -}}
{{- if .Values.crds.enabled -}}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpuprojects.gpufence.dev
  labels:
    {{- include "gpufence.labels" (list . "crds") | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: gpufence.dev
  scope: Cluster
  names:
    kind: GPUProject
    plural: gpuprojects
    singular: gpuproject
    shortNames:
    - gpuproj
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
    - name: Mode
      type: string
      jsonPath: .status.mode
    - name: Pods
      type: integer
      jsonPath: .status.used.pods
    - name: Waiting
      type: integer
      jsonPath: .status.waitingPods
    - name: GPUs
      type: integer
      jsonPath: .status.used.gpus
    - name: GPU-Quota
      type: integer
      jsonPath: .spec.quota.gpus
    - name: Memory
      type: string
      jsonPath: .status.used.memory
    - name: Memory-Quota
      type: string
      jsonPath: .spec.quota.memory
    - name: Threads
      type: integer
      jsonPath: .status.used.threadPercentage
      priority: 1
    - name: Thread-Quota
      type: string
      jsonPath: .spec.quota.threadPercentage
      priority: 1
    - name: Uncapped
      type: integer
      jsonPath: .status.uncappedPods
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: The namespaces of a team, and how much of the cluster's GPUs they may hold.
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
            description: The namespaces of a team, and how much of the cluster's GPUs they may hold.
            properties:
              namespaces:
                description: 'Namespaces of this project, by name. A namespace has one project: one that lists it
                  beats one that selects it, then the oldest wins.'
                items:
                  maxLength: 63
                  pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                  type: string
                type: array
              namespaceSelector:
                description: Further namespaces, by label. An empty selector matches every namespace.
                properties:
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: Labels that a namespace must have.
                    type: object
                  matchExpressions:
                    description: Requirements that a namespace's labels must all meet.
                    items:
                      description: One condition on a label.
                      properties:
                        key:
                          description: The label's key.
                          type: string
                        operator:
                          description: How the label relates to the values.
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: The values, for In and NotIn.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                type: object
              quota:
                description: Limits on the sums over the project's live pods.
                properties:
                  gpus:
                    description: 'GPU units: whole GPUs, shares and MIG instances count as one each.'
                    maximum: 1000000000
                    type: integer
                    minimum: 1
                  exclusiveGpus:
                    description: How many of them may be whole GPUs, whether a pod asks for that or only an unshared
                      node can take it. In a project that limits memory or threads, absent or 0 means none. Elsewhere
                      it means no limit.
                    maximum: 1000000000
                    minimum: 0
                    type: integer
                  memory:
                    description: GPU memory, such as 64Gi. Absent or 0 sets no limit.
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: write a quantity of at least 1Mi, such as 2Gi or 2048Mi (not 2GB, 2 Gi, 2gi or a
                        bare 2048)
                      rule: string(self) == '0' || (string(self).matches('^(0|[0-9]{1,18}([.][0-9]{1,9})?([KMGT]i|[kMGT])|[0-9]{9,18})$')
                        && !quantity(string(self)).isLessThan(quantity('1Mi')))
                  threadPercentage:
                    description: 'Thread percentages added up: 100 is one GPU''s worth. Absent or 0 sets no limit.'
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: write a whole number with no quotes or % sign, such as 25 or 400
                      rule: type(self) == int && self >= 0 && self < 1000000000
                required:
                - gpus
                type: object
              perContainer:
                description: The most that one container may ask for. Also its grant, where nothing else gives one.
                properties:
                  memory:
                    description: GPU memory per GPU, such as 2Gi; at least 512Mi. Absent or 0 sets none.
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: write a quantity of at least 512Mi, such as 2Gi or 2048Mi (not 2GB, 2 Gi, 2gi or
                        a bare 2048)
                      rule: string(self) == '0' || (string(self).matches('^(0|[0-9]{1,18}([.][0-9]{1,9})?([KMGT]i|[kMGT])|[0-9]{9,18})$')
                        && !quantity(string(self)).isLessThan(quantity('512Mi')))
                  threadPercentage:
                    description: Percentage of each GPU's threads, up to 100. Absent or 0 sets none.
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: write a whole number up to 100 with no quotes or % sign, such as 25
                      rule: type(self) == int && self >= 0 && self <= 100
                  gpus:
                    description: GPU units in one container. Absent or 0 sets no limit.
                    maximum: 1000000000
                    minimum: 0
                    type: integer
                type: object
              perUser:
                description: Limits on the sums over one user's live pods in this project.
                properties:
                  gpus:
                    description: GPU units. Absent or 0 sets no limit.
                    maximum: 1000000000
                    minimum: 0
                    type: integer
                  pods:
                    description: GPU pods. Absent or 0 sets no limit.
                    maximum: 1000000000
                    minimum: 0
                    type: integer
                  memory:
                    description: GPU memory, such as 16Gi. Absent or 0 sets no limit.
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: write a quantity of at least 1Mi, such as 2Gi or 2048Mi (not 2GB, 2 Gi, 2gi or a
                        bare 2048)
                      rule: string(self) == '0' || (string(self).matches('^(0|[0-9]{1,18}([.][0-9]{1,9})?([KMGT]i|[kMGT])|[0-9]{9,18})$')
                        && !quantity(string(self)).isLessThan(quantity('1Mi')))
                  threadPercentage:
                    description: Thread percentages added up. Absent or 0 sets no limit.
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: write a whole number with no quotes or % sign, such as 25 or 400
                      rule: type(self) == int && self >= 0 && self < 1000000000
                type: object
              whenFull:
                description: What happens to a pod that does not fit the free quota. Refuse, if absent, fails its
                  creation. Wait creates it behind a scheduling gate, and releases it in its turn.
                enum:
                - Refuse
                - Wait
                type: string
              queue:
                description: 'How the line is served under whenFull: Wait.'
                properties:
                  overtakeFor:
                    description: How long smaller pods may pass one that is first in its user's line and does not
                      fit. 30m if absent, and 0s lets none pass.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: write a duration in h, m and s, such as 90s, 1h30m or 24h
                      rule: self.matches('^(0|([0-9]{1,6}[hms]){1,3})$')
                  gangStartTimeout:
                    description: How long a released gang may take to be all scheduled. Its pods then get an Event,
                      and preemptible ones are evicted. 10m if absent, and 0s waits for ever.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: write a duration in h, m and s, such as 90s, 1h30m or 24h
                      rule: self.matches('^(0|([0-9]{1,6}[hms]){1,3})$')
                type: object
              lending:
                description: Loans of idle quota to and from other projects, for preemptible pods.
                properties:
                  pool:
                    description: 'Projects with the same pool lend each other idle quota. It needs whenFull: Wait.'
                    maxLength: 63
                    type: string
                  lend:
                    description: The most that this project lends.
                    properties:
                      gpus:
                        maximum: 1000000000
                        minimum: 0
                        type: integer
                        description: GPU units. Absent sets no limit, and 0 allows none.
                      exclusiveGpus:
                        maximum: 1000000000
                        minimum: 0
                        type: integer
                        description: Whole GPUs. Absent sets no limit, and 0 allows none.
                      memory:
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: write a quantity of at least 1Mi, such as 2Gi or 2048Mi (not 2GB, 2 Gi, 2gi or
                            a bare 2048)
                          rule: string(self) == '0' || (string(self).matches('^(0|[0-9]{1,18}([.][0-9]{1,9})?([KMGT]i|[kMGT])|[0-9]{9,18})$')
                            && !quantity(string(self)).isLessThan(quantity('1Mi')))
                        description: GPU memory, such as 32Gi. Absent sets no limit, and 0 allows none.
                      threadPercentage:
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: write a whole number with no quotes or % sign, such as 25 or 400
                          rule: type(self) == int && self >= 0 && self < 1000000000
                        description: Thread percentages added up. Absent sets no limit, and 0 allows none.
                    type: object
                  borrow:
                    description: The most that this project borrows.
                    properties:
                      gpus:
                        maximum: 1000000000
                        minimum: 0
                        type: integer
                        description: GPU units. Absent sets no limit, and 0 allows none.
                      exclusiveGpus:
                        maximum: 1000000000
                        minimum: 0
                        type: integer
                        description: Whole GPUs. Absent sets no limit, and 0 allows none.
                      memory:
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: write a quantity of at least 1Mi, such as 2Gi or 2048Mi (not 2GB, 2 Gi, 2gi or
                            a bare 2048)
                          rule: string(self) == '0' || (string(self).matches('^(0|[0-9]{1,18}([.][0-9]{1,9})?([KMGT]i|[kMGT])|[0-9]{9,18})$')
                            && !quantity(string(self)).isLessThan(quantity('1Mi')))
                        description: GPU memory, such as 32Gi. Absent sets no limit, and 0 allows none.
                      threadPercentage:
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: write a whole number with no quotes or % sign, such as 25 or 400
                          rule: type(self) == int && self >= 0 && self < 1000000000
                        description: Thread percentages added up. Absent sets no limit, and 0 allows none.
                    type: object
                  minRuntime:
                    description: How long a preemptible pod on this project's quota runs before it may be evicted,
                      be it a borrower's or the project's own. 10m if absent.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: write a duration in h, m and s, such as 90s, 1h30m or 24h
                      rule: self.matches('^(0|([0-9]{1,6}[hms]){1,3})$')
                type: object
              extraQuota:
                description: Additions to the quota, each until its own time.
                items:
                  description: An addition to the quota that ends by itself. It raises only the limits that the
                    project has.
                  properties:
                    gpus:
                      description: GPU units.
                      maximum: 1000000000
                      minimum: 0
                      type: integer
                    exclusiveGpus:
                      description: Whole GPUs.
                      maximum: 1000000000
                      minimum: 0
                      type: integer
                    memory:
                      description: GPU memory, such as 64Gi.
                      maxLength: 32
                      type: string
                      x-kubernetes-validations:
                      - message: write a quantity of at least 1Mi, such as 2Gi or 2048Mi (not 2GB, 2 Gi, 2gi or
                          a bare 2048)
                        rule: self == '0' || (self.matches('^(0|[0-9]{1,18}([.][0-9]{1,9})?([KMGT]i|[kMGT])|[0-9]{9,18})$')
                          && !quantity(self).isLessThan(quantity('1Mi')))
                    threadPercentage:
                      description: Thread percentages added up.
                      maximum: 1000000000
                      minimum: 0
                      type: integer
                    until:
                      description: When it ends, such as 2027-03-01T00:00:00Z. That stops no running pod.
                      maxLength: 40
                      type: string
                      x-kubernetes-validations:
                      - message: write a date and time with its zone, such as 2027-03-01T00:00:00Z
                        rule: self.matches('^2[0-9]{3}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}([.][0-9]{1,9})?(Z|[+-][01][0-9]:[0-5][0-9])$')
                          && timestamp(self) > timestamp(0)
                  required:
                  - until
                  type: object
                maxItems: 32
                type: array
              models:
                description: The only GPU models that it may use, in the order in which they are preferred. Absent
                  allows any GPU.
                items:
                  description: One kind of GPU that a project may use.
                  properties:
                    name:
                      description: What pods and commands call it, such as h100.
                      maxLength: 63
                      pattern: ^[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                      type: string
                    nodeSelector:
                      additionalProperties:
                        maxLength: 63
                        pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$
                        type: string
                      description: The labels of its nodes. They are added to each pod that gets this model.
                      maxProperties: 8
                      minProperties: 1
                      type: object
                      x-kubernetes-validations:
                      - message: each key must be a node label, such as nvidia.com/gpu.product
                        rule: self.all(key, size(key) <= 253 && key.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))
                    quota:
                      description: Limits on the sums over the pods on this model.
                      properties:
                        gpus:
                          maximum: 1000000000
                          minimum: 0
                          type: integer
                          description: GPU units. Absent sets no limit, and 0 allows none.
                        exclusiveGpus:
                          maximum: 1000000000
                          minimum: 0
                          type: integer
                          description: Whole GPUs. Absent means none if memory or threads are limited here, and
                            otherwise no limit.
                        memory:
                          maxLength: 32
                          type: string
                          x-kubernetes-validations:
                          - message: write a quantity of at least 1Mi, such as 2Gi or 2048Mi (not 2GB, 2 Gi, 2gi
                              or a bare 2048)
                            rule: self == '0' || (self.matches('^(0|[0-9]{1,18}([.][0-9]{1,9})?([KMGT]i|[kMGT])|[0-9]{9,18})$')
                              && !quantity(self).isLessThan(quantity('1Mi')))
                          description: GPU memory, such as 160Gi. Absent sets no limit.
                        threadPercentage:
                          maximum: 1000000000
                          minimum: 0
                          type: integer
                          description: Thread percentages added up. Absent sets no limit.
                      type: object
                  required:
                  - name
                  - nodeSelector
                  type: object
                maxItems: 16
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              allocation:
                description: How pods that ask for nvidia.com/gpu get it. DevicePlugin, if absent, leaves the request
                  as it is. DRA replaces it with a claim for NVIDIA's DRA driver, of the granted memory or of whole
                  GPUs.
                enum:
                - DevicePlugin
                - DRA
                type: string
              hardMemoryLimit:
                description: Whether the driver holds each capped container to its memory. Such pods then go only
                  to nodes that can do it.
                type: boolean
              mode:
                default: Enforce
                description: Enforce injects limits and refuses pods. Audit admits and counts every pod, and warns
                  instead of refusing.
                enum:
                - Enforce
                - Audit
                type: string
              cappedPodsRunOn:
                default: Shared
                description: 'Where capped pods may run: Shared is any node not known to hand out whole GPUs, preferring
                  MPS; MPS is only nodes known to run MPS; Any is every node with a large enough share, and where
                  quota.exclusiveGpus is set, an unshared one only for a pod that no other can take.'
                enum:
                - Shared
                - MPS
                - Any
                type: string
              holdAfterStop:
                description: How long an ended pod's quota (not its device) is kept for its user's next pod, such
                  as 10m.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: write a duration in h, m and s, such as 90s, 1h30m or 24h
                  rule: self.matches('^(0|([0-9]{1,6}[hms]){1,3})$')
              onOveruse:
                default: Report
                description: What to do about a pod that uses more than its grant, or a GPU that it was not given.
                enum:
                - Report
                - Evict
                type: string
              idle:
                description: What to do about a pod that holds a GPU without using it.
                properties:
                  after:
                    description: How long a container may hold a GPU without activity, such as 2h. Absent or 0s
                      never finds it idle.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: write a duration in h, m and s, such as 90s, 1h30m or 24h
                      rule: self.matches('^(0|([0-9]{1,6}[hms]){1,3})$')
                  action:
                    default: Report
                    description: Report posts an Event on the pod. Evict also evicts it.
                    enum:
                    - Report
                    - Evict
                    type: string
                type: object
            required:
            - quota
            type: object
          status:
            description: Written by gpufence.
            properties:
              observedGeneration:
                description: The generation of the spec that this status is about.
                type: integer
              conditions:
                description: Ready; and NamespaceConflict, OverQuota, PreemptionBlocked, CannotAllocate or UnknownFields
                  while they hold.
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
              mode:
                description: 'The mode in force: Audit if either the project or the chart says so.'
                type: string
              namespaces:
                description: The namespaces that belong to this project.
                items:
                  type: string
                type: array
              used:
                type: object
                properties:
                  gpus:
                    type: integer
                    description: GPU units.
                  exclusiveGpus:
                    type: integer
                    description: Whole GPUs.
                  memory:
                    type: string
                    description: GPU memory.
                  threadPercentage:
                    type: integer
                    description: Threads, where 100 is one GPU's worth.
                  pods:
                    type: integer
                    description: GPU pods.
                description: The sums over the project's live pods and claims, but for those on borrowed quota.
              lent:
                type: object
                properties:
                  gpus:
                    type: integer
                    description: GPU units.
                  exclusiveGpus:
                    type: integer
                    description: Whole GPUs.
                  memory:
                    type: string
                    description: GPU memory.
                  threadPercentage:
                    type: integer
                    description: Threads, where 100 is one GPU's worth.
                  pods:
                    type: integer
                    description: GPU pods.
                description: What other projects' pods hold of this project's quota. It is not part of used.
              borrowed:
                type: object
                properties:
                  gpus:
                    type: integer
                    description: GPU units.
                  exclusiveGpus:
                    type: integer
                    description: Whole GPUs.
                  memory:
                    type: string
                    description: GPU memory.
                  threadPercentage:
                    type: integer
                    description: Threads, where 100 is one GPU's worth.
                  pods:
                    type: integer
                    description: GPU pods.
                description: What this project's pods hold of other projects' quotas. It is not part of used.
              models:
                description: The same by GPU model, if the project lists any.
                items:
                  description: The use of one of the project's models.
                  properties:
                    name:
                      description: As in the spec.
                      type: string
                    used:
                      type: object
                      properties:
                        gpus:
                          type: integer
                          description: GPU units.
                        exclusiveGpus:
                          type: integer
                          description: Whole GPUs.
                        memory:
                          type: string
                          description: GPU memory.
                        threadPercentage:
                          type: integer
                          description: Threads, where 100 is one GPU's worth.
                        pods:
                          type: integer
                          description: GPU pods.
                      description: The part of the project's used that is on this model.
                    lent:
                      type: object
                      properties:
                        gpus:
                          type: integer
                          description: GPU units.
                        exclusiveGpus:
                          type: integer
                          description: Whole GPUs.
                        memory:
                          type: string
                          description: GPU memory.
                        threadPercentage:
                          type: integer
                          description: Threads, where 100 is one GPU's worth.
                        pods:
                          type: integer
                          description: GPU pods.
                      description: The same of lent.
                  type: object
                type: array
              uncappedPods:
                description: 'Live GPU pods that lack a limit: older than gpufence or the limit, or from Audit.'
                type: integer
              waitingPods:
                description: Pods that wait for quota. They are not part of used.
                type: integer
              holds:
                description: Quota that holdAfterStop keeps for users whose pods have ended. It is not part of used.
                items:
                  description: One user's holds.
                  properties:
                    user:
                      description: Whose next pods can use it.
                      type: string
                    held:
                      type: object
                      properties:
                        gpus:
                          type: integer
                          description: GPU units.
                        exclusiveGpus:
                          type: integer
                          description: Whole GPUs.
                        memory:
                          type: string
                          description: GPU memory.
                        threadPercentage:
                          type: integer
                          description: Threads, where 100 is one GPU's worth.
                        pods:
                          type: integer
                          description: GPU pods.
                      description: How much.
                    until:
                      description: When the last of it expires.
                      format: date-time
                      type: string
                  type: object
                type: array
              ledger:
                description: gpufence's own record of sums and reservations. Its format may change.
                type: string
            type: object
            x-kubernetes-map-type: atomic
        required:
        - spec
{{- end }}

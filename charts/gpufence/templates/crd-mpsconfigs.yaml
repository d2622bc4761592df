{{- /* Written by `make generate` from devtools/generate/crds.py. */ -}}
{{- if .Values.crds.enabled -}}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: mpsconfigs.gpufence.dev
  labels:
    {{- include "gpufence.labels" (list . "crds") | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: gpufence.dev
  scope: Namespaced
  names:
    kind: MPSConfig
    plural: mpsconfigs
    singular: mpsconfig
    shortNames:
    - mps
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
    - name: Project
      type: string
      jsonPath: .status.project
    - name: Memory
      type: string
      jsonPath: .status.defaults.memory
    - name: Threads
      type: integer
      jsonPath: .status.defaults.threadPercentage
    - name: Max-Memory
      type: string
      jsonPath: .status.max.memory
    - name: Max-Threads
      type: integer
      jsonPath: .status.max.threadPercentage
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: The MPS defaults and ceilings of one namespace. Its name must be "default".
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
            description: The MPS defaults and ceilings of one namespace. Its name must be "default".
            properties:
              defaults:
                description: What a GPU container gets when its pod states no amount.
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
                type: object
              max:
                description: The most that one container may ask for. It can only tighten the project's perContainer.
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
            type: object
          status:
            description: Written by gpufence.
            properties:
              observedGeneration:
                description: The generation of the spec that this status is about.
                type: integer
              conditions:
                description: Ready. Its reason is Clamped where a tighter ceiling overrides this config.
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
              project:
                description: The project of this namespace.
                type: string
              mode:
                description: The mode in force.
                type: string
              defaults:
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
                description: The defaults in force.
              max:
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
                description: The ceilings in force.
              quota:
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
                description: The project's quota.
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
                description: The sums over the project's live pods. Only in a project of up to five namespaces.
            type: object
        x-kubernetes-validations:
        - rule: self.metadata.name == 'default'
          message: a namespace has one MPSConfig, and it must be named "default"
{{- end }}

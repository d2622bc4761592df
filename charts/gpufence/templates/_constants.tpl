{{/* Written by `make generate` from devtools/generate/constants.py. */}}

{{- define "gpufence.keyPrefix" -}}
gpufence.dev/
{{- end -}}

{{- define "gpufence.projectLabel" -}}
gpufence.dev/project
{{- end -}}

{{- define "gpufence.sharingLabel" -}}
gpufence.dev/sharing
{{- end -}}

{{- define "gpufence.pauseLabel" -}}
gpufence.dev/pause-agent
{{- end -}}

{{- define "gpufence.otherSchedulersAnnotations" -}}
['gpu-fraction', 'gpu-memory']
{{- end -}}

{{- define "gpufence.otherSchedulersResources" -}}
['nvidia.com/gpumem', 'nvidia.com/gpumem-percentage', 'nvidia.com/gpucores']
{{- end -}}

{{- define "gpufence.meteringLabel" -}}
gpufence.dev/metering
{{- end -}}

{{- define "gpufence.podUidAnnotation" -}}
gpufence.dev/pod-uid
{{- end -}}

{{- define "gpufence.templatePrefix" -}}
gpufence-
{{- end -}}

{{- define "gpufence.quotaGate" -}}
gpufence.dev/quota
{{- end -}}

{{- define "gpufence.releasedAtAnnotation" -}}
gpufence.dev/released-at
{{- end -}}

{{- define "gpufence.preemptedAtAnnotation" -}}
gpufence.dev/preempted-at
{{- end -}}

{{- define "gpufence.lenderLabel" -}}
gpufence.dev/lender
{{- end -}}

{{- define "gpufence.modelLabel" -}}
gpufence.dev/model
{{- end -}}

{{- define "gpufence.userAnnotation" -}}
gpufence.dev/user
{{- end -}}

{{- define "gpufence.ticketLabel" -}}
gpufence.dev/ticket
{{- end -}}

{{- define "gpufence.creatorAnnotation" -}}
gpufence.dev/creator
{{- end -}}

{{- define "gpufence.scaleUpAnnotation" -}}
gpufence.dev/scale-up
{{- end -}}

{{- define "gpufence.soleCreatorAnnotation" -}}
gpufence.dev/sole-creator
{{- end -}}

{{- define "gpufence.prepareAnnotation" -}}
gpufence.dev/prepare
{{- end -}}

{{- define "gpufence.immutableAnnotations" -}}
^(gpufence[.]dev/memory$|gpufence[.]dev/thread-percentage$|gpufence[.]dev/exclusive$|gpufence[.]dev/user$|gpufence[.]dev/claims$|gpufence[.]dev/queued-at$|gpufence[.]dev/released-at$|gpufence[.]dev/preempted-at$|gpufence[.]dev/gang-size$|gpufence[.]dev/gang$|gpufence[.]dev/preemptible$|gpufence[.]dev/model$|memory[.]gpufence[.]dev/|thread-percentage[.]gpufence[.]dev/)
{{- end -}}

{{- define "gpufence.amountAnnotations" -}}
^(gpufence[.]dev/memory$|gpufence[.]dev/thread-percentage$|gpufence[.]dev/exclusive$|memory[.]gpufence[.]dev/|thread-percentage[.]gpufence[.]dev/)
{{- end -}}

{{- define "gpufence.restartAnnotation" -}}
kubectl.kubernetes.io/restartedAt
{{- end -}}

{{- define "gpufence.placementFields" -}}
['nodeSelector', 'affinity', 'tolerations', 'topologySpreadConstraints', 'schedulingGates']
{{- end -}}

{{- define "gpufence.healthCondition" -}}
GPUHealthy
{{- end -}}

{{- define "gpufence.devicesVariable" -}}
NVIDIA_VISIBLE_DEVICES
{{- end -}}

{{- define "gpufence.noDevices" -}}
['', 'void', 'none']
{{- end -}}

{{- define "gpufence.gpuClasses" -}}
['gpu.nvidia.com', 'mig.nvidia.com', 'vfio.gpu.nvidia.com']
{{- end -}}

{{- define "gpufence.workloadResources" -}}
- {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["replicationcontrollers"], "operations": ["CREATE", "UPDATE"], "scope": "Namespaced"}
- {"apiGroups": ["apps"], "apiVersions": ["v1"], "resources": ["deployments", "statefulsets", "daemonsets", "replicasets"], "operations": ["CREATE", "UPDATE"], "scope": "Namespaced"}
- {"apiGroups": ["batch"], "apiVersions": ["v1"], "resources": ["jobs", "cronjobs"], "operations": ["CREATE", "UPDATE"], "scope": "Namespaced"}
{{- end -}}

{{/*
The agent holds NVML open, which blocks a driver upgrade, a MIG change and a reset. Before those, the GPU operator
relabels the node to stop its own pods, and from 26.7 other clients too. The DaemonSet then takes the agent off it.
*/}}
{{- define "gpufence.notPaused" -}}
- {key: {{ include "gpufence.pauseLabel" $ }}, operator: DoesNotExist}
- {key: nvidia.com/gpu.deploy.client, operator: NotIn, values: [paused-for-driver-upgrade, paused-for-mig-change, "false"]}
{{- range list "device-plugin" "gpu-feature-discovery" "dcgm-exporter" "operator-validator" }}
- {key: nvidia.com/gpu.deploy.{{ . }}, operator: NotIn, values: [paused-for-driver-upgrade, paused-for-mig-change]}
{{- end }}
{{- end -}}

{{- if .Values.agent.enabled -}}
{{- $who := list . "agent" -}}
{{- $agent := .Values.agent -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpufence.metadata" $who | nindent 2 }}
spec:
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  selector:
    matchLabels:
      {{- include "gpufence.selector" $who | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gpufence.labels" $who | nindent 8 }}
      {{- $device := dict "nvidia.cdi.k8s.io/container.agent" "management.nvidia.com/gpu=all" }}
      {{- with merge (ternary $device dict $agent.nri) $agent.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "gpufence.name" . }}-agent
      {{- include "gpufence.pullSecrets" . | nindent 6 }}
      priorityClassName: {{ $agent.priorityClassName | quote }}
      enableServiceLinks: false
      # NVML names processes by their host PIDs.
      hostPID: true
      {{- with $agent.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      tolerations: {{ toJson $agent.tolerations }}
      nodeSelector: {{ toJson $agent.nodeSelector }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- if $agent.nodeSelector }}
              - matchExpressions:
                  {{- include "gpufence.notPaused" . | nindent 18 }}
              {{- else }}
              {{- range $key, $value := $agent.gpuNodeLabels }}
              - matchExpressions:
                  - {key: {{ quote $key }}, {{ if $value }}operator: In, values: [{{ quote $value }}]{{ else }}operator: Exists{{ end }}}
                  {{- include "gpufence.notPaused" $ | nindent 18 }}
              {{- end }}
              {{- end }}
      containers:
        - name: agent
          {{- include "gpufence.image" . | nindent 10 }}
          args:
            - agent
            - --node-name=$(NODE_NAME)
            - --interval={{ $agent.intervalSeconds }}
            - --nvml-timeout={{ $agent.nvmlTimeoutSeconds }}
            - --metrics-port={{ $agent.metricsPort }}
            {{- with $agent.idleWatts }}
            - --idle-watts={{ . }}
            {{- end }}
            {{- if $agent.simulate }}
            - --simulate=/etc/gpufence/simulated/gpus.yaml
            {{- end }}
          env:
            {{- include "gpufence.env" . | trim | nindent 12 }}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: GPUFENCE_CGROUP_ROOT, value: /cgroups}
            {{- if $agent.driverRoot }}
            - {name: GPUFENCE_DRIVER_ROOT, value: /driver}
            {{- else if not (or $agent.simulate $agent.nri) }}
            # Every GPU for monitoring, and none for computing.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- if $agent.migMonitoring }}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            {{- end }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ $agent.metricsPort }}}
          {{- include "gpufence.probes" . | nindent 10 }}
          # The reason for an exit, such as a missing NVML, then shows in `kubectl describe pod`.
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson $agent.resources }}
          securityContext:
            # Only UID 0 may open the kubelet's socket.
            runAsUser: 0
            readOnlyRootFilesystem: true
            {{- if $agent.privileged }}
            privileged: true
            {{- else if $agent.migMonitoring }}
            capabilities: {drop: [ALL], add: [SYS_ADMIN]}
            seccompProfile: {type: RuntimeDefault}
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
            {{- end }}
          volumeMounts:
            # The folder and not the socket, which a restarted kubelet makes anew.
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            # The driver knows a container's hard limit by its cgroup's folder.
            - {name: cgroups, mountPath: /cgroups, readOnly: true}
            {{- if $agent.driverRoot }}
            - {name: driver, mountPath: /driver, readOnly: true, mountPropagation: HostToContainer}
            {{- end }}
            {{- if $agent.simulate }}
            - {name: simulated, mountPath: /etc/gpufence/simulated, readOnly: true}
            {{- end }}
      volumes:
        - name: pod-resources
          hostPath: {path: {{ printf "%s/pod-resources" $agent.kubeletRoot | quote }}}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup}
        {{- with $agent.driverRoot }}
        - name: driver
          hostPath: {path: {{ quote . }}}
        {{- end }}
        {{- if $agent.simulate }}
        - name: simulated
          configMap: {name: {{ include "gpufence.name" . }}-simulated-gpus}
        {{- end }}
{{- end }}

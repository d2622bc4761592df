{{/*
The Deployment, Service and disruption budget of a component that serves HTTPS.
Takes a dict of root, component, command (a list) and values (that component's).
*/}}
{{- define "gpufence.server" -}}
{{- $who := list .root .component -}}
{{- $values := .values -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpufence.metadata" $who | nindent 2 }}
spec:
  replicas: {{ $values.replicas }}
  strategy:
    # On the host's network a new pod needs the old one's port.
    rollingUpdate: {{ ternary "{maxSurge: 0, maxUnavailable: 1}" "{maxSurge: 1, maxUnavailable: 0}" (default false $values.hostNetwork) }}
  selector:
    matchLabels:
      {{- include "gpufence.selector" $who | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gpufence.labels" $who | nindent 8 }}
      annotations:
        {{- if eq .root.Values.tls.mode "helm" }}
        # A new CA must not wait for the kubelet to refresh the mounted Secret.
        checksum/ca: {{ get (include "gpufence.helmCertificate" .root | fromJson) "ca.crt" | sha256sum }}
        {{- end }}
        kubectl.kubernetes.io/default-container: {{ .component }}
        {{- with $values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "gpufence.name" .root }}-{{ .component }}
      {{- include "gpufence.pullSecrets" .root | nindent 6 }}
      priorityClassName: {{ $values.priorityClassName | quote }}
      # Service links would add GPUFENCE_* variables.
      enableServiceLinks: false
      {{- if $values.hostNetwork }}
      hostNetwork: true
      {{- end }}
      nodeSelector: {{ toJson $values.nodeSelector }}
      tolerations: {{ toJson $values.tolerations }}
      affinity: {{ toJson $values.affinity }}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "gpufence.selector" $who | nindent 14 }}
        {{- end }}
      containers:
        - name: {{ .component }}
          {{- include "gpufence.image" .root | nindent 10 }}
          args:
            {{- toYaml .command | nindent 12 }}
            - --port={{ $values.port }}
            - --metrics-port={{ $values.metricsPort }}
          env:
            # Without a fixed threshold, glibc keeps the buffers of large reviews in its heap after they are freed.
            - {name: MALLOC_MMAP_THRESHOLD_, value: "131072"}
            {{- include "gpufence.env" .root | trim | nindent 12 }}
          ports:
            - {name: https, containerPort: {{ $values.port }}}
            - {name: metrics, containerPort: {{ $values.metricsPort }}}
          {{- include "gpufence.probes" . | nindent 10 }}
          lifecycle:
            # Keeps serving until every node has taken this pod out of the Service.
            preStop:
              sleep: {seconds: 5}
          resources: {{ toJson $values.resources }}
          securityContext:
            {{- include "gpufence.restricted" . | nindent 12 }}
          volumeMounts:
            - {name: tls, mountPath: /etc/gpufence/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: {{ include "gpufence.tlsSecretName" .root | quote }}}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "gpufence.metadata" $who | nindent 2 }}
spec:
  selector:
    {{- include "gpufence.selector" $who | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
{{- if gt (int $values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "gpufence.metadata" $who | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "gpufence.selector" $who | nindent 6 }}
{{- end }}
{{- end -}}

{{/*
Namespaced objects carry the release's name. Cluster-wide ones are all called gpufence, so that a second
installation, which would fight the first over every ledger, is refused by Helm.
*/}}
{{- define "gpufence.name" -}}
{{- ternary .Release.Name (printf "%s-gpufence" .Release.Name) (contains "gpufence" .Release.Name) | trunc 45 | trimSuffix "-" -}}
{{- end -}}

{{/* Takes (list $ component). */}}
{{- define "gpufence.selector" -}}
app.kubernetes.io/name: gpufence
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "gpufence.labels" -}}
{{- $root := first . -}}
{{ include "gpufence.selector" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
helm.sh/chart: {{ printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_" }}
{{- end -}}

{{/* The metadata of a component's namespaced object. Takes (list $ component). */}}
{{- define "gpufence.metadata" -}}
name: {{ include "gpufence.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "gpufence.labels" . | nindent 2 }}
{{- end -}}

{{/* A component's ServiceAccount, bound to the ClusterRole gpufence-<component>. Takes (list $ component). */}}
{{- define "gpufence.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpufence.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpufence-{{ last . }}
  labels:
    {{- include "gpufence.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpufence-{{ last . }}}
subjects:
  {{- include "gpufence.subject" . | nindent 2 }}
{{- end -}}

{{- define "gpufence.webhookAccount" -}}
system:serviceaccount:{{ .Release.Namespace }}:{{ include "gpufence.name" . }}-webhook
{{- end -}}

{{- define "gpufence.subject" -}}
- kind: ServiceAccount
  name: {{ include "gpufence.name" (first .) }}-{{ last . }}
  namespace: {{ (first .).Release.Namespace | quote }}
{{- end -}}

{{- define "gpufence.image" -}}
{{- $image := .Values.image -}}
image: {{ printf "%s%s" $image.repository (ternary (printf "@%s" $image.digest) (printf ":%s" (default .Chart.AppVersion $image.tag)) (ne $image.digest "")) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end -}}

{{- define "gpufence.pullSecrets" -}}
imagePullSecrets: [{{ range .Values.image.pullSecrets }}{name: {{ quote . }}}, {{ end }}]
{{- end -}}

{{/* What the restricted Pod Security level asks of a container. */}}
{{- define "gpufence.restricted" -}}
runAsNonRoot: true
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end -}}

{{- define "gpufence.probes" -}}
startupProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 1
  failureThreshold: 120
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 3
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
{{- end -}}

{{/* gpufence.settings.Settings, as JSON. */}}
{{- define "gpufence.settings" -}}
{{- dict
  "namespace" .Release.Namespace
  "mode" .Values.mode
  "unassigned_namespaces" .Values.unassignedNamespaces
  "unmetered_claims" .Values.unmeteredClaims
  "exempt_namespaces" .Values.exemptNamespaces
  "shareable_resources" .Values.shareableResources
  "sized_resources" .Values.sizedResources
  "device_plugin" .Values.devicePlugin.vendor
  "several_units_on" .Values.devicePlugin.severalUnitsOn
  "stale_after_seconds" .Values.agent.staleAfterSeconds
  "trusted_creators" .Values.trustedCreators
  "max_waiting_pods" .Values.maxWaitingPods
  "recovery" .Values.recovery.enabled
  "eviction_grace_seconds" .Values.watchdog.graceSeconds
  "evictions_per_minute" .Values.watchdog.evictionsPerMinute
  | toJson -}}
{{- end -}}

{{- define "gpufence.env" -}}
{{- range $name, $value := include "gpufence.settings" . | fromJson }}
- name: GPUFENCE_{{ upper $name }}
  value: {{ ternary $value (toJson $value) (kindIs "string" $value) | replace "$" "$$" | quote }}
{{- end }}
{{- end -}}

{{- define "gpufence.namespaceSelector" -}}
namespaceSelector:
  matchExpressions:
    - key: kubernetes.io/metadata.name
      operator: NotIn
      values: {{ concat (list "kube-system" .Release.Namespace) .Values.exemptNamespaces | uniq | toJson }}
{{- end -}}

{{/* A component's rights in the release's own namespace. Takes (list $ component rules). */}}
{{- define "gpufence.role" -}}
{{- $who := initial . -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpufence.metadata" $who | nindent 2 }}
rules: {{ toJson (last .) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "gpufence.metadata" $who | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "gpufence.name" (first .) }}-{{ last $who }}}
subjects:
  {{- include "gpufence.subject" $who | nindent 2 }}
{{- end -}}

{{- $metrics := .Values.monitoring.networkPolicy -}}
{{- $cidrs := .Values.webhook.networkPolicy.apiServerCidrs -}}
{{- range $component, $runs := dict "webhook" true "agent" .Values.agent.enabled "pipelines" .Values.pipelines.enabled }}
{{- $narrowsHttps := and (eq $component "webhook") $cidrs }}
{{- if and $runs (or $metrics.enabled $narrowsHttps) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "gpufence.metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "gpufence.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- if ne $component "agent" }}
    - ports: [{port: {{ (get $.Values $component).port }}}]
      {{- if $narrowsHttps }}
      from:
        {{- range $cidrs }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
      {{- end }}
    {{- end }}
    # A kubelet's probes reach this port whatever the policy says.
    - ports: [{port: {{ (get $.Values $component).metricsPort }}}]
      {{- if $metrics.enabled }}
      from:
        - namespaceSelector:
            matchExpressions:
              - key: kubernetes.io/metadata.name
                operator: In
                values: {{ append $metrics.namespaces $.Release.Namespace | uniq | toJson }}
      {{- end }}
{{- end }}
{{- end }}

{{- if and .Values.agent.enabled .Values.agent.simulate -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpufence.metadata" (list . "simulated-gpus") | nindent 2 }}
data:
  gpus.yaml: {{ toYaml .Values.agent.simulate | quote }}
{{- end }}

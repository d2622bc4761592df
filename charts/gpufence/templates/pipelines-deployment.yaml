{{- if .Values.pipelines.enabled -}}
{{- /* One replica: transitions run where the Lease is held, so a second could only keep its callers waiting. */ -}}
{{ include "gpufence.server" (dict "root" . "component" "pipelines" "command" (list "pipeline" "serve") "values" (merge (dict "replicas" 1) .Values.pipelines)) }}
{{- end }}

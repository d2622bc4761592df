{{- define "gpufence.tlsSecretName" -}}
{{- if eq .Values.tls.mode "existingSecret" -}}
{{- required "tls.mode=existingSecret needs tls.secretName" .Values.tls.secretName -}}
{{- else -}}
{{- /* Apart, so that a change of mode never leaves Helm and cert-manager writing one Secret. */ -}}
{{- include "gpufence.name" . }}-{{ ternary "tls" "certificate" (eq .Values.tls.mode "helm") -}}
{{- end -}}
{{- end -}}

{{- define "gpufence.dnsNames" -}}
{{- $name := include "gpufence.name" . -}}
{{- list (printf "%s-webhook.%s.svc" $name .Release.Namespace) (printf "%s-pipelines.%s.svc" $name .Release.Namespace) | toJson -}}
{{- end -}}

{{/* For tls.mode=helm: the Secret's data, as JSON. Made once per render, since several templates need the same. */}}
{{- define "gpufence.helmCertificate" -}}
{{- if not (hasKey .Release "gpufenceCertificate") -}}
  {{- $data := (lookup "v1" "Secret" .Release.Namespace (include "gpufence.tlsSecretName" .)).data -}}
  {{- if not $data -}}
    {{- $names := include "gpufence.dnsNames" . | fromJsonArray -}}
    {{- $ca := genCA "gpufence-ca" 3650 -}}
    {{- $pair := genSignedCert "gpufence" nil $names 3650 $ca -}}
    {{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $pair.Cert) "tls.key" (b64enc $pair.Key) -}}
  {{- end -}}
  {{- $_ := set .Release "gpufenceCertificate" $data -}}
{{- end -}}
{{- toJson .Release.gpufenceCertificate -}}
{{- end -}}

{{/*
The secret path of a phase's webhooks. Takes (list $ phase).

The replicas write it, and replace it now and then. An upgrade leaves it as it finds it, which is also how replicas
of 0.1.0 keep their paths for as long as they run. A render that must be the same every time leaves it out.
*/}}
{{- define "gpufence.path" -}}
{{- $root := first . -}}
{{- $key := printf "gpufencePath-%s" (last .) -}}
{{- if not (hasKey $root.Release $key) -}}
  {{- $kind := ternary "MutatingWebhookConfiguration" "ValidatingWebhookConfiguration" (eq (last .) "mutate") -}}
  {{- $live := dict -}}
  {{- range (lookup "admissionregistration.k8s.io/v1" $kind "" "gpufence").webhooks -}}
    {{- if eq .name "workloads.gpufence.dev" }}{{ $live = . }}{{ end -}}
  {{- end -}}
  {{- $fresh := ternary (printf "/%s/%s" (last .) (randBytes 32 | sha256sum | trunc 32)) "" (eq $root.Values.tls.mode "helm") -}}
  {{- $_ := set $root.Release $key (dig "clientConfig" "service" "path" $fresh $live) -}}
{{- end -}}
{{- get $root.Release $key -}}
{{- end -}}

{{/* The fields of a webhook that fails open. Takes (list $ phase). */}}
{{- define "gpufence.webhook" -}}
{{- include "gpufence.client" (list (first .) (include "gpufence.path" .)) -}}
{{- end -}}

{{/* The same of one that fails closed, whose path the API server's errors show to users. See secret_paths.py. */}}
{{- define "gpufence.exposedWebhook" -}}
{{- $path := include "gpufence.path" . -}}
{{- if hasPrefix (printf "/%s/" (last .)) $path -}}
  {{- $path = printf "/%s/exposed/%s" (last .) (sha256sum $path | trunc 32) -}}
{{- end -}}
{{- include "gpufence.client" (list (first .) $path) -}}
{{- end -}}

{{/* Takes (list $ path). */}}
{{- define "gpufence.client" -}}
{{- $root := first . -}}
admissionReviewVersions: [v1]
matchPolicy: Equivalent
clientConfig:
  service:
    name: {{ include "gpufence.name" $root }}-webhook
    namespace: {{ $root.Release.Namespace | quote }}
    {{- with last . }}
    path: {{ quote . }}
    {{- end }}
    port: 443
  {{- if eq $root.Values.tls.mode "helm" }}
  caBundle: {{ get (include "gpufence.helmCertificate" $root | fromJson) "ca.crt" }}
  {{- else if eq $root.Values.tls.mode "existingSecret" }}
  caBundle: {{ required "tls.mode=existingSecret needs tls.caBundle (try --set-file)" $root.Values.tls.caBundle | b64enc }}
  {{- end }}
{{- end -}}

{{- define "gpufence.webhookAnnotations" -}}
# Argo CD then applies this once the replicas are ready.
argocd.argoproj.io/sync-wave: "1"
{{- if eq .Values.tls.mode "certManager" }}
cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/{{ include "gpufence.name" . }}-serving
{{- end -}}
{{- end -}}

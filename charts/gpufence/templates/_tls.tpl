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

{{/* The fields that every webhook shares. Takes (list $ path). */}}
{{- define "gpufence.webhook" -}}
{{- $root := first . -}}
admissionReviewVersions: [v1]
matchPolicy: Equivalent
clientConfig:
  service:
    name: {{ include "gpufence.name" $root }}-webhook
    namespace: {{ $root.Release.Namespace | quote }}
    path: {{ last . }}
    port: 443
  {{- if eq $root.Values.tls.mode "helm" }}
  caBundle: {{ get (include "gpufence.helmCertificate" $root | fromJson) "ca.crt" }}
  {{- else if eq $root.Values.tls.mode "existingSecret" }}
  caBundle: {{ required "tls.mode=existingSecret needs tls.caBundle (try --set-file)" $root.Values.tls.caBundle | b64enc }}
  {{- end }}
{{- end -}}

{{- define "gpufence.injectCa" -}}
{{- if eq .Values.tls.mode "certManager" -}}
cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/{{ include "gpufence.name" . }}-serving
{{- end -}}
{{- end -}}

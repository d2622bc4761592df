{{- $name := include "gpufence.name" . -}}
{{- if eq .Values.tls.mode "helm" -}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "gpufence.metadata" (list . "tls") | nindent 2 }}
type: kubernetes.io/tls
data: {{ include "gpufence.helmCertificate" . }}
{{- else if eq .Values.tls.mode "certManager" -}}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "gpufence.metadata" (list . "serving") | nindent 2 }}
spec:
  secretName: {{ include "gpufence.tlsSecretName" . }}
  dnsNames: {{ include "gpufence.dnsNames" . }}
  privateKey: {algorithm: ECDSA, size: 256}
  issuerRef: {{ .Values.tls.issuerRef | default (dict "kind" "Issuer" "name" (printf "%s-ca" $name)) | toJson }}
{{- if not .Values.tls.issuerRef }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "gpufence.metadata" (list . "self-signed") | nindent 2 }}
spec:
  selfSigned: {}
---
# A CA that outlives the serving certificates, so that a renewal never changes what the API server must trust.
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "gpufence.metadata" (list . "ca") | nindent 2 }}
spec:
  isCA: true
  commonName: gpufence-ca
  secretName: {{ $name }}-ca
  duration: 87600h0m0s
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {kind: Issuer, name: {{ $name }}-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "gpufence.metadata" (list . "ca") | nindent 2 }}
spec:
  ca: {secretName: {{ $name }}-ca}
{{- end }}
{{- end }}

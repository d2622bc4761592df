{{- with .Values.webhook.networkPolicy.apiServerCidrs -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "gpufence.metadata" (list $ "webhook") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "gpufence.selector" (list $ "webhook") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: https}]
      from:
        {{- range . }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
    - ports: [{port: metrics}]
{{- end }}

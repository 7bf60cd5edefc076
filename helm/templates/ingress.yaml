{{- with .Values.ingress }}
{{- if .enabled }}
{{- $name := include "warmturn.name" $ }}
{{- $host := required "ingress.host is needed for an Ingress" .host }}
apiVersion: networking.k8s.io/v1
kind: Ingress
{{ include "warmturn.metadata" (dict "root" $ "name" $name "annotations" .annotations) }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .tlsSecret }}
  tls:
    - hosts: [{{ quote $host }}]
      secretName: {{ quote . }}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          {{- range .paths }}
          - path: {{ quote . }}
            pathType: Prefix
            backend:
              service:
                name: {{ $name }}
                port: {name: http}
          {{- end }}
{{- end }}
{{- end }}

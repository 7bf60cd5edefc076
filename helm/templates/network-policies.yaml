{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $name := include "warmturn.name" . }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "warmturn.metadata" (dict "root" . "name" (printf "%s-workers" $name)) }}
spec:
  podSelector:
    matchLabels: {{- include "warmturn.releaseSelector" . | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [prefill, decode]}
  policyTypes: [Ingress]
  ingress:
    {{- /* Any port: NIXL, the collectives, and further ranks in one pod all choose their own. */}}
    - from:
        - podSelector:
            matchLabels: {{- include "warmturn.releaseSelector" . | nindent 14 }}
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [router, prefill, decode]}
    {{- with $policy.scrapers }}
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: 8101}]
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "warmturn.metadata" (dict "root" . "name" (printf "%s-router" $name)) }}
spec:
  podSelector:
    matchLabels: {{- include "warmturn.roleSelector" (dict "root" . "role" "router") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      {{- with $policy.clients }}
      {{- /* Not the scrapers: the API shares this port, and their default is every pod. */}}
      from:
        {{- toYaml . | nindent 8 }}
        - podSelector:
            matchLabels: {{- include "warmturn.roleSelector" (dict "root" $ "role" "test") | nindent 14 }}
      {{- end }}
{{- end }}

{{- $name := include "warmturn.name" . }}
{{- with .Values.monitoring.serviceMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "warmturn.metadata" (dict "root" $ "name" $name "labels" .labels) }}
spec:
  selector:
    matchLabels: {{- include "warmturn.releaseSelector" $ | nindent 6 }}
  endpoints:
    {{- range $port := list "http" "probes" }}
    - port: {{ $port }}
      interval: {{ $.Values.monitoring.serviceMonitor.interval }}
      relabelings:
        - {action: replace, targetLabel: release, replacement: {{ quote $.Release.Name }}}
    {{- end }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "warmturn.metadata" (dict "root" $ "name" $name "labels" .labels) }}
spec:
  {{- /* Every selector in the file starts with job!="". Two releases must not alert for each other. */}}
  {{- $.Files.Get "files/alerts.yaml" | replace `job!=""` (include "warmturn.series" $) | nindent 2 }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "warmturn.metadata" (dict "root" $ "name" (printf "%s-dashboard" $name) "labels" .labels) }}
data:
  warmturn.json: {{ $.Files.Get "files/dashboard.json" | quote }}
{{- end }}
{{- end }}

{{- /* KEDA asks for as many workers as the query's result divided by the threshold. */}}
{{- range $role := include "warmturn.pools" . | fromJsonArray }}
{{- $this := dict "root" $ "role" $role }}
{{- $own := get $.Values $role }}
{{- $scaling := $own.autoscaling }}
{{- if $scaling.enabled }}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
{{- fail (printf "%s.autoscaling.minReplicas is more than maxReplicas" $role) }}
{{- end }}
{{- $series := printf `{%s,role="%s"}` (include "warmturn.series" $) $role }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
{{ include "warmturn.metadata" (dict "root" $ "role" $role "name" (include "warmturn.roleName" $this)) }}
spec:
  scaleTargetRef:
    {{- if gt (int $own.groupSize) 1 }}
    apiVersion: leaderworkerset.x-k8s.io/v1
    kind: LeaderWorkerSet
    name: {{ include "warmturn.groupName" $this }}
    {{- else }}
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "warmturn.roleName" $this }}
    {{- end }}
  minReplicaCount: {{ int $scaling.minReplicas }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  {{- with $scaling.behavior }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{- toYaml . | nindent 8 }}
  {{- end }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "autoscaling needs monitoring.prometheusUrl" $.Values.monitoring.prometheusUrl | quote }}
        {{- if eq $role "prefill" }}
        query: {{ printf "sum(avg_over_time(warmturn_queued_tokens%s[1m]))" $series | quote }}
        {{- else }}
        query: {{ printf "sum(avg by (pod) (warmturn_kv_pressure_ratio%s)) / %d" $series (int $own.groupSize) | quote }}
        {{- end }}
        threshold: {{ toJson $scaling.target | quote }}
        {{- /* Missing metrics must not read as an idle pool. */}}
        ignoreNullValues: "false"
{{- end }}
{{- end }}

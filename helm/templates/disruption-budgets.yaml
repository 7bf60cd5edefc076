{{- /* A pool's budget covers its anchors too, so that one group is whole before the next goes. */}}
{{- range $role := prepend (include "warmturn.pools" . | fromJsonArray) "router" }}
{{- $this := dict "root" $ "role" $role }}
{{- $budget := (get $.Values $role).disruptionBudget }}
{{- if $budget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "warmturn.metadata" (dict "root" $ "role" $role "name" (include "warmturn.roleName" $this)) }}
spec:
  maxUnavailable: {{ toJson $budget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "warmturn.roleSelector" $this | nindent 6 }}
{{- end }}
{{- end }}

{{- range $role := prepend (include "warmturn.pools" . | fromJsonArray) "router" }}
{{- $this := dict "root" $ "role" $role }}
---
apiVersion: v1
kind: ConfigMap
{{ include "warmturn.metadata" (dict "root" $ "role" $role "name" (include "warmturn.roleName" $this)) }}
data:
  config.yaml: |
    {{- include "warmturn.config" $this | nindent 4 }}
{{- end }}

{{- /* Pools that differ in these would both start, and the prefill pool would never be used. */}}
{{- if has "prefill" (include "warmturn.pools" . | fromJsonArray) }}
{{- $prefill := include "warmturn.config" (dict "root" . "role" "prefill") | fromYaml }}
{{- $decode := include "warmturn.config" (dict "root" . "role" "decode") | fromYaml }}
{{- range $key, $default := dict "tp" 1 "dtype" "auto" "kv-cache-dtype" "auto" }}
{{- if ne (dig $key $default $prefill | toString) (dig $key $default $decode | toString) }}
{{- fail (printf "the pools exchange KV, so they need the same %s: set it in `config`" $key) }}
{{- end }}
{{- end }}
{{- end }}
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

{{- range $value := ternary (list "clusterToken" "apiKey") (list "clusterToken") .Values.apiKey.enabled }}
{{- $given := get $.Values $value }}
{{- if not $given.existingSecret }}
{{- $name := include "warmturn.secretName" (dict "root" $ "value" $value) }}
{{- $kept := (lookup "v1" "Secret" $.Release.Namespace $name).data | default dict }}
---
apiVersion: v1
kind: Secret
{{ include "warmturn.metadata" (dict "root" $ "name" $name) }}
data:
  {{ $given.key | quote }}: {{ get $kept $given.key | default (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
{{- end }}

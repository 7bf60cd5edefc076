{{- with .Values.modelCache.claim }}
{{- if .enabled }}
{{- if $.Values.modelCache.volume }}{{ fail "set modelCache.volume or modelCache.claim.enabled, not both" }}{{ end }}
apiVersion: v1
kind: PersistentVolumeClaim
{{ include "warmturn.metadata" (dict "root" $ "name" (printf "%s-cache" (include "warmturn.name" $))) }}
spec:
  accessModes: {{ toJson .accessModes }}
  {{- with .storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .size }}}
{{- end }}
{{- end }}

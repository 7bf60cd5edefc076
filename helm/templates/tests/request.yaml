{{- $name := include "warmturn.name" . }}
{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
apiVersion: v1
kind: Pod
{{ include "warmturn.metadata" (dict "root" . "role" "test" "name" (printf "%s-test" $name) "annotations" $hook) }}
spec:
  {{- include "warmturn.podBasics" . | nindent 2 }}
  restartPolicy: Never
  {{- with .Values.router.nodeSelector }}
  nodeSelector: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with .Values.router.tolerations }}
  tolerations: {{- toYaml . | nindent 4 }}
  {{- end }}
  containers:
    - name: request
      {{- include "warmturn.containerBasics" . | nindent 6 }}
      command: [python, -c, {{ .Files.Get "files/send_request.py" | quote }}]
      args: ["http://{{ $name }}.{{ .Release.Namespace }}.svc:{{ int .Values.service.port }}"]
      env:
        - {{ include "warmturn.noGpus" . }}
      {{- if .Values.apiKey.enabled }}
        - name: API_KEY
          valueFrom: {{- include "warmturn.secretReference" (dict "root" . "value" "apiKey") | nindent 12 }}
      {{- end }}
      resources:
        limits: {cpu: 200m, memory: 64Mi}

apiVersion: v1
kind: Service
{{ include "warmturn.metadata" (dict "root" . "role" "router" "name" (include "warmturn.name" .) "annotations" .Values.service.annotations) }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "warmturn.roleSelector" (dict "root" . "role" "router") | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
{{- range $role := include "warmturn.pools" . | fromJsonArray }}
{{- $this := dict "root" $ "role" $role }}
---
apiVersion: v1
kind: Service
{{ include "warmturn.metadata" (dict "root" $ "role" $role "name" (include "warmturn.roleName" $this)) }}
spec:
  clusterIP: None
  {{- /*
  Routers hear each worker's state from the worker itself, sooner than DNS could tell them. They
  need the address of one that is still loading, and of one that is handing over as it drains.
  */}}
  publishNotReadyAddresses: true
  selector:
    {{- include "warmturn.roleSelector" $this | nindent 4 }}
    {{- include "warmturn.workerLabel" $ | nindent 4 }}
  ports:
    - {name: grpc, port: 8100, targetPort: grpc, appProtocol: tcp}
    - {name: probes, port: 8101, targetPort: probes, appProtocol: http}
{{- end }}

{{- /*
Whatever its restartPolicy, LeaderWorkerSet deletes a whole group when the leader's pod goes, since
that pod owns the others. So the leader is an idle anchor, placed like the routers, and no rank.
*/}}
{{- range $role := include "warmturn.pools" . | fromJsonArray }}
{{- $this := dict "root" $ "role" $role }}
{{- $own := get $.Values $role }}
{{- if gt (int $own.groupSize) 1 }}
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
{{ include "warmturn.metadata" (dict "root" $ "role" $role "name" (include "warmturn.groupName" $this)) }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  startupPolicy: LeaderCreated
  networkConfig: {subdomainPolicy: Shared}
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ pick $own.rollout "maxSurge" "maxUnavailable" | toJson }}
  leaderWorkerTemplate:
    size: {{ add1 $own.groupSize }}
    restartPolicy: None
    leaderTemplate:
      metadata:
        labels: {{- merge (include "warmturn.roleSelector" $this | fromYaml) $own.podLabels | toYaml | nindent 10 }}
        {{- $stay := dict "cluster-autoscaler.kubernetes.io/safe-to-evict" "false" "karpenter.sh/do-not-disrupt" "true" }}
        annotations: {{- merge (deepCopy $own.podAnnotations) $stay | toYaml | nindent 10 }}
      spec:
        {{- include "warmturn.podBasics" $ | nindent 8 }}
        {{- with $own.podSpec.priorityClassName }}
        priorityClassName: {{ quote . }}
        {{- end }}
        {{- with $.Values.router.nodeSelector }}
        nodeSelector: {{- toYaml . | nindent 10 }}
        {{- end }}
        affinity:
          {{- with $.Values.router.affinity.nodeAffinity }}
          nodeAffinity: {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- /* One node must not hold every group's anchor. */}}
          podAntiAffinity:
            preferredDuringSchedulingIgnoredDuringExecution:
              - weight: 100
                podAffinityTerm:
                  topologyKey: kubernetes.io/hostname
                  labelSelector:
                    matchLabels:
                      {{- include "warmturn.roleSelector" $this | nindent 22 }}
                      leaderworkerset.sigs.k8s.io/worker-index: "0"
        tolerations:
          {{- /* The ranks need nothing from it, so a failed node is no reason to delete it. */}}
          - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute}
          - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute}
          {{- with $.Values.router.tolerations }}
          {{- toYaml . | nindent 10 }}
          {{- end }}
        containers:
          - name: anchor
            {{- include "warmturn.containerBasics" $ | nindent 12 }}
            command: [sh, -c, "trap 'exit 0' TERM; sleep infinity & wait"]
            env: [{{ include "warmturn.noGpus" $ }}]
            resources:
              limits: {cpu: 50m, memory: 32Mi}
    workerTemplate: {{- include "warmturn.pod" $this | nindent 6 }}
{{- end }}
{{- end }}

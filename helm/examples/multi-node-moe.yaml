# A mixture of experts over several nodes. Each worker is a group of pods, one rank in each.
# It needs LeaderWorkerSet, KEDA, the Prometheus Operator and a ReadWriteMany storage class.
model: Qwen/Qwen3-30B-A3B

image:
  variant: cuda

config:
  device: cuda

modelCache:
  claim: {enabled: true, size: 200Gi}

# Use the labels that mark out your RDMA network.
fabric:
  topologyKey: topology.kubernetes.io/zone
  groupTopologyKey: example.com/rack

prefill: &worker
  groupSize: 2
  resources:
    # The RDMA resource is named by your device plugin's configuration.
    limits: {nvidia.com/gpu: 1, rdma/hca: 1, cpu: 8, memory: 96Gi}
  sharedMemory: 8Gi
  startupSeconds: 3600
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  autoscaling: {enabled: true, minReplicas: 1, maxReplicas: 4}

decode:
  <<: *worker
  groupSize: 4
  autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 4}

ingress:
  enabled: true
  host: llm.example.com
  tlsSecret: llm-tls

monitoring:
  prometheusUrl: http://prometheus-operated.monitoring.svc:9090
  # kube-prometheus-stack ignores these two unless they have `labels: {release: ITS_RELEASE}`.
  serviceMonitor: {enabled: true}
  alerts: {enabled: true}
  dashboard: {enabled: true}

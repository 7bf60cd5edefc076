# One node with four GPUs: a prefill worker and three decode workers, one GPU each.
model: Qwen/Qwen3-8B

image:
  variant: cuda

config:
  device: cuda
  gpu-memory-utilization: 0.9

fabric:
  topologyKey: kubernetes.io/hostname

prefill: &worker
  replicas: 1
  resources:
    limits: {nvidia.com/gpu: 1, cpu: 8, memory: 48Gi}
    requests: {ephemeral-storage: 20Gi} # each pod downloads the model
  sharedMemory: 8Gi
  # No GPU is free for a new pod until an old one has left.
  rollout: {maxSurge: 0, maxUnavailable: 1}
  # A replacement must join the others on their node, so a budget would block its drain for ever.
  disruptionBudget: {enabled: false}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

decode:
  <<: *worker
  replicas: 3

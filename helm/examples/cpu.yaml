# A small model on any cluster with four cores and 7 GiB to spare.
model: HuggingFaceTB/SmolLM2-135M-Instruct

router:
  replicas: 1

prefill:
  resources:
    limits: {cpu: 1, memory: 2Gi}

decode:
  replicas: 2
  resources:
    limits: {cpu: 1, memory: 2Gi}

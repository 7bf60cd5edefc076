apiVersion: v2
name: warmturn
description: A disaggregated LLM server for chat and agent traffic
type: application
version: 0.1.0
appVersion: 0.1.0
# For matchLabelKeys in pod affinity, and a preStop sleep.
kubeVersion: ">=1.31.0-0"

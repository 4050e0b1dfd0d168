# For Qwen3 targets, on eight CPU cores a replica.
model: Qwen/Qwen3-0.6B
options:
  device: cpu
  threads: 8
  kv-cache-memory-bytes: 16G
resources:
  requests: {cpu: 9, memory: 24Gi}
  limits: {memory: 24Gi}

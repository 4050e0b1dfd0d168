# For Llama 3.1, 3.2 and 3.3 targets, on one GPU a replica.
model: meta-llama/Llama-3.2-1B-Instruct
hfTokenSecret: hf-token  # the model is gated
options:
  device: cuda
resources:
  requests: {cpu: 2, memory: 8Gi}
  limits: {memory: 12Gi, nvidia.com/gpu: 1}

version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
max-model-len: 4096
kv-cache-memory-bytes: 4G
memory-tokens: 2M
memory-max-age: 7d
learn: true

# Drafts from the fleet's memory alone, for any targets. A replica uses one core.
memoryOnly: true
options:
  memory-tokens: 16M
  memory-max-age: 7d
  # This outlasts a restart of the container. To outlast the pod, set it to null and enable stateVolume.
  state-dir: /cache/state
resources:
  requests: {cpu: 1, memory: 2Gi}
  limits: {memory: 2Gi}

# A service that only passes shared answers between engines, of any targets. A replica uses one core.
memoryOnly: true
options:
  memory-tokens: 16M
  memory-max-age: 7d
# Engines refill a replica that restarts. To keep its text and its orders on a disk, enable stateVolume.
resources:
  requests: {cpu: 1, memory: 2Gi}
  limits: {memory: 2Gi}

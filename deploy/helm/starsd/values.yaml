# The draft model: a Hugging Face name, or a folder in `extraVolumes`. Required, unless `memoryOnly`.
# A list serves several. An engine whose tokenizer none of them has gets translated drafts.
model: ""
# Run no draft model, and only pass shared answers between engines. See ../values-memory.yaml.
memoryOnly: false
# Further options of `starsd serve`, by their flags' names. The chart sets the ports and keys.
options: {}

image:
  # Built from deploy/Dockerfile.
  repository: starsd
  tag: ""  # the chart's appVersion
  digest: ""  # sha256:…, in place of the tag
  pullPolicy: IfNotPresent
imagePullSecrets: []

keys:
  # A Secret with the files that `starsd keygen` wrote. Required, unless `insecure` is true.
  secretName: ""
  insecure: false
# A Secret whose key `token` opens gated models.
hfTokenSecret: ""

# Where downloaded models are kept: any source of a volume, such as
# {persistentVolumeClaim: {claimName: models}}. Without it, each new pod downloads its model.
modelCache: {}
# A claim for each replica, as its --state-dir, so that shared answers and adapters outlast a pod.
# The replicas are then a StatefulSet, which replaces one at a time.
stateVolume:
  enabled: false
  size: 2Gi
  storageClassName: ""  # the cluster's default

replicaCount: 2
# As in a Deployment. By default a rollout starts a new replica first. If `resources` has a GPU,
# it stops an old one first, so that it needs no spare GPU.
rollingUpdate: {}
# How long a stopping replica serves its open sessions.
drainTimeoutSeconds: 30
# How long a replica may take to download and load its model.
startupTimeoutSeconds: 900

resources:
  requests: {cpu: 2, memory: 6Gi}
  limits: {memory: 6Gi}

networkPolicy:
  enabled: true
  # Who may reach the draft port, and who the HTTP port, as NetworkPolicy peers.
  engines:
    - podSelector:
        matchLabels: {starsd-client: "true"}
  # Also admit the pods with the label starsd-client: "true" in these namespaces.
  # Their endpoint is tcp://RELEASE-starsd.NAMESPACE.svc:7400.
  engineNamespaces: []
  monitoring:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

autoscaling:
  # It needs starsd:load in the custom metrics API. This rule for prometheus-adapter is untested:
  #   - seriesQuery: 'starsd:load{namespace!="",pod!=""}'
  #     resources: {template: <<.Resource>>}
  #     name: {as: starsd_load}
  #     metricsQuery: avg by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[2m]))
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  metricName: starsd_load
  # Replicas are added above a load of 0.5, so that each has time left to draft ahead.
  targetLoad: 500m

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# The alerts and the dashboard cover every release of this chart, so enable them in only one.
# The alerts, as a PrometheusRule.
alerts:
  enabled: false
  labels: {}
# The dashboard, as a ConfigMap that Grafana's sidecar finds by these labels.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

# Set runAsUser and fsGroup to null where the cluster assigns them, as OpenShift does.
podSecurityContext:
  runAsUser: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
serviceAccountName: ""
priorityClassName: ""
runtimeClassName: ""
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# The manual is docs/kubernetes.md, and ci/ has complete samples.

# No image is published. Build the Dockerfile, and push the result or load it into the cluster.
image:
  repository: hooklatch
  tag: "" # The chart's appVersion. A `digest` may stand in its place.
imagePullSecrets: [] # Names

# Runs NATS, PostgreSQL, Mailpit and Jaeger too. Their data goes with their pods.
# Without `config.sources`, it adds a Stripe source and three effects to try.
trial:
  enabled: false
  images:
    nats: {repository: nats, tag: 2.14.8-alpine}
    postgres: {repository: postgres, tag: 17-alpine}
    mailpit: {repository: axllent/mailpit, tag: v1.29.5}
    jaeger: {repository: jaegertracing/jaeger, tag: 2.12.0}

# hooklatch.toml as YAML, less its effects. It goes into a ConfigMap, so write each secret as {env: NAME} or
# {file: /secrets/SECRET/KEY}. What is left out is taken from files/defaults.yaml.
config: {}

# Files to put beside hooklatch.toml, by name: templates, or a CA's certificate.
files: {}

# Names of existing Secrets. Here and below, each key becomes an environment variable and a file /secrets/SECRET/KEY.
secrets:
  stream: [] # For every pod
  database: [] # For every pod but ingress and the effects that have a database of their own

# Each of these can also be set under `ingress`, `inbox`, `fetcher`, `admin` and any effect, as can `image` and `secrets`.
defaults:
  replicas: 1
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}
  autoscaling:
    by: none # `cpu` makes an HPA. `backlog`, for the inbox and effects, makes a KEDA ScaledObject.
    maxReplicas: 6 # The least is `replicas`. On Kafka, more than the partitions claim nothing.
    cpuPercent: 70
    backlogPerReplica: 1000
  env: [] # As in a container
  podLabels: {}
  podAnnotations: {}
  podSecurityContext: {runAsUser: 65532, runAsGroup: 65532, fsGroup: 65532}
  serviceAccountName: "" # An existing one. No pod uses the Kubernetes API.
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: [] # If empty, replicas prefer different nodes and zones
  allowFrom: [] # With `networkPolicy`: the peers that may reach the service's own port
  egress: [] # With `networkPolicy`: if not empty, the only egress rules beside DNS

ingress:
  replicas: 2 # While none is ready, deliveries depend on the sender's retries.
  secrets: [] # The sources' signing secrets
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 768Mi} # Raise it with config.ingress.max_in_flight.

inbox: {}

fetcher:
  replicas: 0 # 1 or more for backfills, polls and outboxes
  secrets: [] # The sources' API keys

admin:
  secrets: [] # Its tokens

# One Deployment each:
#   mail:
#     config: {kind: email, ...}  # The table [effects.mail]
#     secrets: [smtp]             # For this effect alone
#     databaseSecrets: []         # With config.database.url: for this effect, admin and the migration
#     image: {repository: ..., tag: ...}  # Required for `kind: external`
effects: {}

# It also takes `resources`, `env` and the pod settings of `defaults`.
migration:
  secrets: [] # Read last, so a DATABASE_URL here gives the migration a role of its own

# Both route only /hooks, and only to ingress.
expose:
  ingress:
    enabled: false
    host: ""
    className: ""
    tlsSecret: ""
    annotations: {} # Let bodies of 25 MiB through.
  httpRoute:
    enabled: false
    parentRefs: []
    hostnames: []

# Closes every port, but ingress's to all (or its `allowFrom`) and the others to their `allowFrom`.
networkPolicy:
  enabled: false
  monitorFrom: [] # The peers that may read /metrics

monitoring:
  labels: {} # Those that your Prometheus selects ServiceMonitors and PrometheusRules by
  serviceMonitor: false
  prometheusRule: false
  dashboard: false # A ConfigMap for Grafana's sidecar
  runbookUrl: docs/operations.md # Where your people can open that page
  prometheusUrl: "" # For KEDA to ask

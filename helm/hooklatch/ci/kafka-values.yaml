# Kafka, a Gateway, and an effect with an image of its own that KEDA scales.
image:
  repository: registry.example.com/hooklatch

secrets:
  stream: [kafka] # KAFKA_PASSWORD
  database: [database] # DATABASE_URL
ingress:
  secrets: [stripe] # STRIPE_WEBHOOK_SECRET
  egress:
    - to: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kafka}}}]
admin:
  secrets: [admin] # ADMIN_TOKEN

config:
  stream:
    url: kafka+tls://kafka.kafka:9093
    user: hooklatch
    password: {env: KAFKA_PASSWORD}
    partitions: 12
  sources:
    billing:
      provider: stripe
      secrets: [{env: STRIPE_WEBHOOK_SECRET}]

effects:
  shipping:
    image: {repository: shipping, tag: "0.1.0"}
    autoscaling: {by: backlog, maxReplicas: 12}
    config:
      kind: external
      url: http://warehouse.shop/notes
      rules:
        - name: paid
          source: billing
          types: [invoice.paid]
          once_per: body.data.object.id
          text: "Invoice {{ body.data.object.id }} was paid."

expose:
  httpRoute:
    enabled: true
    parentRefs: [{name: public, namespace: gateways}]
    hostnames: [hooks.example.com]

networkPolicy:
  enabled: true
  monitorFrom:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}

monitoring:
  serviceMonitor: true
  prometheusUrl: http://prometheus-operated.monitoring:9090

# Your own NATS and PostgreSQL, a role for the migration, and an Ingress. Each Secret exists already.
image:
  repository: registry.example.com/hooklatch

secrets:
  stream: [stream] # STREAM_URL
  database: [database] # DATABASE_URL
migration:
  secrets: [database-owner] # DATABASE_URL
ingress:
  secrets: [stripe] # STRIPE_WEBHOOK_SECRET
  autoscaling: {by: cpu}
admin:
  secrets: [admin] # ADMIN_TOKEN

config:
  environment: production
  stream: {syncs: true} # Your word that NATS has `sync_interval: always`. Or give its monitor_url.
  database: {connections: 4}
  sources:
    billing:
      provider: stripe
      secrets: [{env: STRIPE_WEBHOOK_SECRET}]

files:
  receipt.html: |
    <p>We received <b>{{ body.data.object.amount_paid | money(body.data.object.currency) }}</b>.</p>

effects:
  access:
    replicas: 2
    secrets: [access] # token
    allowFrom:
      - podSelector: {matchLabels: {app: shop}}
    config:
      kind: entitlement
      listen: 0.0.0.0:8082
      token: {file: /secrets/access/token}
      sources: [billing]
      features: {price_pro: [pro]}
  contacts:
    databaseSecrets: [crm-database] # CRM_DATABASE_URL
    config:
      kind: crm
      destination: postgres
      database: {url: {env: CRM_DATABASE_URL}}
      rules:
        - name: payer
          source: billing
          types: [invoice.paid]
          match: {stripe_id: body.data.object.customer}
          fields: {email: body.data.object.customer_email}
  mail:
    secrets: [smtp] # SMTP_URL
    config:
      kind: email
      smtp: {url: {env: SMTP_URL}}
      from: Shop <billing@example.com>
      rules:
        - name: receipt
          source: billing
          types: [invoice.paid]
          once_per: body.data.object.id
          to: "{{ body.data.object.customer_email }}"
          subject: Your receipt
          html: {file: receipt.html}

expose:
  ingress: {enabled: true, host: hooks.example.com, tlsSecret: hooks-tls}

networkPolicy:
  enabled: true
  monitorFrom:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}

monitoring:
  serviceMonitor: true
  prometheusRule: true
  dashboard: true

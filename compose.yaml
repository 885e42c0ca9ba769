# hooklatch on one machine, a container for each service. See docs/kubernetes.md#compose.
# The default secrets are public, so every port is published on loopback only.
name: hooklatch

x-database: &database
  DATABASE_URL: postgres://postgres:${POSTGRES_PASSWORD:-trial}@postgres/hooklatch

x-hooklatch: &hooklatch
  image: hooklatch:0.1.0
  pull_policy: never # `migrate` builds it.
  environment: *database
  volumes: ["./examples/compose:/etc/hooklatch:ro"]
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-service: &service
  <<: *hooklatch
  restart: unless-stopped
  stop_grace_period: 30s # Draining takes up to 25.
  depends_on:
    migrate: {condition: service_completed_successfully}

services:
  migrate:
    <<: *hooklatch
    build: .
    pull_policy: build
    command: [migrate]
    depends_on:
      nats: {condition: service_healthy}
      postgres: {condition: service_healthy}

  ingress:
    <<: *service
    command: [serve, ingress]
    environment:
      WEBHOOK_SECRET: ${WEBHOOK_SECRET:-whsec_trial}
    ports: ["127.0.0.1:8080:8080"]

  inbox:
    <<: *service
    command: [serve, inbox]

  admin:
    <<: *service
    command: [serve, admin]
    environment:
      <<: *database
      ADMIN_TOKEN: ${ADMIN_TOKEN:-a-public-token-for-a-trial-of-admin}
    ports: ["127.0.0.1:8081:8081"]

  access:
    <<: *service
    command: [serve, effect, access]
    environment:
      <<: *database
      ACCESS_TOKEN: ${ACCESS_TOKEN:-a-public-token-for-a-trial-of-access}
    ports: ["127.0.0.1:8082:8082"]

  contacts:
    <<: *service
    command: [serve, effect, contacts]

  mail:
    <<: *service
    command: [serve, effect, mail]

  nats:
    image: nats:2.14.8-alpine
    command: [--config, /etc/nats.conf, --http_port, "8222"]
    restart: unless-stopped
    volumes: ["./helm/hooklatch/files/trial/nats.conf:/etc/nats.conf:ro", "nats:/data"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 2s
      retries: 30

  postgres:
    image: postgres:17-alpine
    restart: unless-stopped
    environment:
      POSTGRES_DB: hooklatch
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-trial}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # By TCP: while it sets itself up, it answers on its socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, postgres]
      interval: 2s
      retries: 30

  mailpit:
    image: axllent/mailpit:v1.29.5
    command: [--disable-version-check, --smtp-disable-rdns]
    restart: unless-stopped
    ports: ["127.0.0.1:8025:8025"]

  jaeger:
    image: jaegertracing/jaeger:2.12.0
    command: [--config, /etc/jaeger.yaml]
    restart: unless-stopped
    volumes: ["./helm/hooklatch/files/trial/jaeger.yaml:/etc/jaeger.yaml:ro"]
    ports: ["127.0.0.1:16686:16686"]

volumes:
  nats:
  postgres:

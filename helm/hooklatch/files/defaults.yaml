# What `config` has unless the values say otherwise. Not in values.yaml, where Helm would merge {env} with {file}.
environment: production
stream:
  url: {env: STREAM_URL}
database:
  url: {env: DATABASE_URL}
admin:
  tokens:
    - {name: ops, role: operator, secret: {env: ADMIN_TOKEN}}

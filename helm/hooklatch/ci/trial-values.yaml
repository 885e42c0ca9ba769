trial:
  enabled: true

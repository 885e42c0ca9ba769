from {schema}.payloads where lowest between $1 and $2 and $2 = any (deliveries)

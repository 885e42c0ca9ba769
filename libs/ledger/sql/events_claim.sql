insert into {schema}.events (
    event_key, fingerprint, delivery_id, received_at, occurred_at, fingerprint_version, secret_index, source, tenant,
    event_id, origin, event_type, account, object_id, api_version, provider_delivery_id, correlation_id, traceparent,
    subject_key
)
select * from unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19)
order by 1
on conflict (event_key) do nothing
returning delivery_id

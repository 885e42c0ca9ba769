-- Gives what the search index needs.
with old as (
    delete from {schema}.format_1_events where ctid >= $1::tid and ctid < $2::tid returning *
), keys as (
    insert into {schema}.keys (slot, filed_at, received_at) select {schema}.slot(event_id, event_key), received_at, received_at from old
), history as (
    insert into {schema}.event_history (
        filed_at, received_at, occurred_at, event_key, fingerprint, delivery_id, accepted_id, subject_key, fingerprint_version,
        secret_index, source, tenant, event_id, origin, event_type, account, object_id, api_version, provider_delivery_id,
        correlation_id, traceparent
    )
    select received_at, received_at, occurred_at, event_key, fingerprint, delivery_id, accepted_id, subject_key, fingerprint_version,
        secret_index, source, tenant, event_id, origin, event_type, account, object_id, api_version, provider_delivery_id,
        correlation_id, traceparent
    from old
)
select json_agg(event) from (select received_at, event_key, event_id, object_id, subject_key, account, event_type, source from old) event

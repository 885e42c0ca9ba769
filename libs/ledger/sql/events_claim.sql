with claimed as (
    insert into {schema}.events (
        event_key, fingerprint, delivery_id, received_at, occurred_at, fingerprint_version, secret_index, source, tenant,
        event_id, origin, event_type, account, object_id, api_version, provider_delivery_id, correlation_id, traceparent,
        subject_key
    )
    select unnest($1), unnest($2), unnest($3), unnest($4), unnest($5), unnest($6), unnest($7), unnest($8), unnest($9),
        unnest($10), unnest($11), unnest($12), unnest($13), unnest($14), unnest($15), unnest($16), unnest($17), unnest($18),
        unnest($19)
    on conflict (event_key) do nothing
    returning delivery_id
)
select array(table claimed)

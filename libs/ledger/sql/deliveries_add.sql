insert into {schema}.later_deliveries (
    delivery_id, event_key, received_at, secret_index, verdict, source, origin, provider_delivery_id, traceparent
)
select * from unnest($1, $2, $3, $4, $5, $6, $7, $8, $9)
order by 1
on conflict (delivery_id) do nothing
returning delivery_id

select event_key, event_id, event_type, source, account, object_id, received_at, occurred_at, fingerprint,
    coalesce(accepted_id, delivery_id) as payload_id,
    1 + (select count(*) from {schema}.later_deliveries d where d.event_key = e.event_key) as deliveries
from {schema}.events e
where true

select verdict
from {schema}.deliveries
where event_key = (select event_key from {schema}.events where event_id = $1)
order by received_at

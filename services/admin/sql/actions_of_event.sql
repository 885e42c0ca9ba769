select unnest(actions) from {schema}.receipts where event_key = $1
union
select effect_key
from {schema}.replay_actions a
join {schema}.replay_receipts r using (event_key, replay_id)
where event_key = $1 and not is_preview

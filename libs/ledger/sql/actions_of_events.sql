select own.event_key, effect_key, rule, a.event_key = own.event_key and finished_at is null
from (
    select event_key, unnest(actions) from {schema}.receipts where event_key = any ($1)
    union select event_key, effect_key from {schema}.replay_actions where event_key = any ($1)
    union select event_key, effect_key from {schema}.actions where event_key = any ($1) and finished_at is null
) own (event_key, effect_key)
join {schema}.actions a using (effect_key)

insert into {schema}.contents (effect_key, hold_after, claim, input, envelope)
select effect_key, hold_after, claim::json, input::json, envelope
from unnest($1, $2, $3, $4, $5) as new (effect_key, hold_after, claim, input, envelope)

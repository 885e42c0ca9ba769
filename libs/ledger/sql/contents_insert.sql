insert into {schema}.contents (effect_key, hold_after, claim, input, envelope, trace)
select effect_key, hold_after, claim::json, input::json, envelope, trace::json
from unnest($1, $2, $3, $4, $5, $6) as new (effect_key, hold_after, claim, input, envelope, trace)

insert into {schema}.contents (effect_key, hold_after, claim, input, envelope, trace, subject_key)
select effect_key, hold_after, claim::json, input::json, envelope, trace::json, subject_key
from unnest($1, $2, $3, $4, $5, $6, $7) as new (effect_key, hold_after, claim, input, envelope, trace, subject_key)

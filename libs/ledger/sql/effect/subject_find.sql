-- The actions about the subject $1, or of its events $2, each with its event and resource.
select effect_key, event_key, resource from {schema}.work where subject_key = $1
union
select a.effect_key, a.event_key, a.resource
from (
    select effect_key, event_key from {schema}.history where subject_key = $1 and effect_key is not null
    union
    select unnest(actions), event_key from unnest($2) as key, lateral (select * from {schema}.receipts where event_key = key offset 0) r
) wanted,
    lateral (select * from {schema}.actions where effect_key = wanted.effect_key offset 0) a
where a.event_key = wanted.event_key

-- The actions about the subject $1, or of its events with the slots $2, each with its event and resource.
select effect_key, event_key, event_id, resource from {schema}.work where subject_key = $1
union
select a.effect_key, a.event_key, wanted.event_id, a.resource
from (
    select effect_key, event_key, event_id from {schema}.history where subject_key = $1 and effect_key is not null
    union
    select unnest(actions), event_key, event_id
    from unnest($2) as slot, lateral (select * from {schema}.receipts where event_slot = slot offset 0) r
) wanted,
    lateral (
        select * from {schema}.all_actions
        where slot in (wanted.effect_key, {schema}.slot(wanted.event_id, wanted.effect_key))
        offset 0
    ) a
where a.event_key = wanted.event_key

update {schema}.receipts r
set outcome = 'same_action',
    reason = 'the same action as ' || coalesce(
        (
            select 'the event ' || event_id
            from {schema}.receipts
            where event_key = coalesce(repeat.earlier, (select event_key from {schema}.actions where effect_key = r.actions[1]))
        ),
        'an earlier event, or an imported key'
    )
from unnest($1, $2) as repeat (event_key, earlier)
where r.event_key = any ($1) and r.event_key = repeat.event_key

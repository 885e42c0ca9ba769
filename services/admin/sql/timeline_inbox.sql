(
    select received_at as at, 'delivery' as step, verdict as outcome,
        concat_ws(', ', case verdict when 'first' then 'claimed the event' when 'changed' then 'other content, quarantined' end,
            'provider''s delivery ' || provider_delivery_id) as detail
    from (
        select received_at, 'first' as verdict, provider_delivery_id from {schema}.claimed_events where slot = $2
        union all
        select received_at, verdict, provider_delivery_id from {schema}.later_deliveries where event_key = $1
    ) deliveries
    order by received_at
    limit 200
)
union all
select at, 'decision', decision, actor || ': ' || note
from {schema}.decisions
where subject = any (array(select delivery_id from {schema}.quarantine where event_key = $1))

-- $1 has the slot of the event of each delivery in $2, or null if it has none.
(
    select json_agg(json_build_object('slot', k.slot, 'first', (
        select first from (
            select delivery_id, fingerprint, fingerprint_version, api_version, origin,
                array(select fingerprint from {schema}.quarantine q where q.event_key = h.event_key) as quarantined
            from {schema}.event_history h
            where h.filed_at = k.filed_at and h.received_at = k.received_at and {schema}.is_slot_of(k.slot, h.event_key)
            limit 1
        ) first
    )))
    from claimed k
) as claimed,
array(
    select delivery_id from {schema}.later_deliveries
    where delivery_id = any (array(
        select delivery from (select unnest($1) as event, unnest($2) as delivery) batch
        where event is null or event in (select slot from claimed)
    ))
) as recorded

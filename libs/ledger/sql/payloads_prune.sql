-- An open quarantine entry keeps both of the versions that a person has to compare.
delete from {schema}.payloads
where delivery_id = any (array(
    select delivery_id
    from {schema}.payloads
    where delivery_id < $1 and delivery_id not in (
        select delivery_id from {schema}.quarantine where closed_at is null
        union all
        select coalesce(e.accepted_id, e.delivery_id)
        from {schema}.quarantine q join {schema}.events e using (event_key)
        where q.closed_at is null
    )
    limit $2
    for update skip locked
))

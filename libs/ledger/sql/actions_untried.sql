from (
    select *
    from {schema}.actions a
    where not is_replayed and state = 'pending' and due_at <= $1 and reason is null
        and (resource is null or not exists (
            select from {schema}.actions other where other.resource = a.resource and other.state = 'running'
        ))
    order by due_at desc
    limit 1
    for update skip locked
) a
cross join lateral (select * from {schema}.contents where effect_key = a.effect_key offset 0) c

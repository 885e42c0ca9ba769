-- The columns are worked out in their order, which is the order of the locks: resources, work, keys.
--
-- The statement sees the tables as they were when it began, so what it reads is out of date if it had to wait for a lock.
-- `is_fresh` shows that, and the caller then asks again.
(
    select json_agg(json_build_object(
        'key', resource, 'state', state,
        'is_fresh', turn = coalesce((select turn + 1 from {schema}.resources old where old.resource = locked.resource), 0)
    ))
    from locked
) as resources,
(
    select json_agg(action)
    from (
        select action from {schema}.work where resource = any (array(select resource from locked))
        union all
        select action from (select action from {schema}.work where effect_key = any ($1) and resource is null order by effect_key for update) alone
    ) work
) as work,
(
    select json_agg(json_build_object(
        'slot', k.slot, 'is_finished', k.filed_at is not null,
        'is_fresh', k.filed_at is null or (k.filed_at = any (array(select filed_at from {schema}.keys same where same.slot = k.slot for update))) is true,
        'row', (
            select h from {schema}.history h
            where h.filed_at = k.filed_at
                and ({schema}.is_slot_of(k.slot, effect_key) or ({schema}.is_slot_of(k.slot, event_key) and outcome is not null))
            limit 1
        )
    ))
    from (select * from {schema}.keys where slot = any ($3) order by slot) k
) as keys

-- Each part reads a range of an index, so actions that wait for a time or an event cost nothing here. Of those that are due,
-- it looks at the first thousand.
select least(
    (select min(greatest(created_at, ready_at)) from {schema}.work where is_failing),
    (
        select min(since) from unnest(array[false, true]) as replayed, lateral (
            select greatest(created_at, ready_at) as since from {schema}.work
            where state = 'pending' and is_replayed = replayed and due_at <= now()
            order by state, is_replayed, due_at limit 1000
        ) due
    ),
    (
        select min(prepare_at) from (values (false, false), (false, true), (true, false), (true, true)) as queue (f, c), lateral (
            select prepare_at from {schema}.work
            where fetches = f and is_cancellable = c and prepare_at <= now()
            order by fetches, is_cancellable, prepare_at limit 1
        ) due
    )
)

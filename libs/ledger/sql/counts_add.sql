counted as (
    insert into {schema}.counts as c (minute, source, what, shard, count, last_at, last_pushed_at)
    select unnest($1), unnest($2), unnest($3), pg_backend_pid() % 4, unnest($4), unnest($5), unnest($6)
    on conflict (minute, source, what, shard) do update
    set count = c.count + excluded.count, last_at = greatest(c.last_at, excluded.last_at),
        last_pushed_at = greatest(c.last_pushed_at, excluded.last_pushed_at)
)

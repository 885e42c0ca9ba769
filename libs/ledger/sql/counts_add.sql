insert into {schema}.counts as c (minute, source, what, shard, count, last_at)
select date_trunc('minute', at), source, what, pg_backend_pid() % 4, count(*), max(at)
from unnest($1, $2, $3) as new (at, source, what)
group by 1, 2, 3
order by 1, 2, 3
on conflict (minute, source, what, shard) do update
set count = c.count + excluded.count, last_at = greatest(c.last_at, excluded.last_at)

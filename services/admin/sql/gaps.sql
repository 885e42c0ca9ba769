-- One loss is a row for each partition, found at one time.
select kind, sum(messages)::bigint as messages, min(after) as after, max(before) as before
from {schema}.gaps
where closed_at is null
group by kind, found_at
order by found_at
limit 20

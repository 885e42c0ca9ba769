-- At most $1 rows, ending with the one that reaches $2 bytes. The transaction idles while they are published, and one
-- that always idled for too long would send the same rows for ever.
with oldest as (
    select number, octet_length(body) as size from {schema}.outbox order by number limit $1 for update skip locked
), sized as (
    select number, sum(size) over (order by number) - size as before from oldest
)
delete from {schema}.outbox where number = any (array(select number from sized where before < $2))
returning number, event_id, body, created_at

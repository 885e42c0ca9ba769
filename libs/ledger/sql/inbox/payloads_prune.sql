-- An open quarantine entry keeps both of the versions that a person has to compare. Their rows are given back, for
-- the caller to store again without their neighbours.
with wanted as (
    select delivery_id from {schema}.quarantine where closed_at is null
    union all
    select (select coalesce(accepted_id, delivery_id) from {schema}.claimed_events where slot = {schema}.slot(q.event_id, q.event_key))
    from {schema}.quarantine q
    where q.closed_at is null
), expired as (
    select number, kept
    from {schema}.payloads,
        lateral (select array(select id from unnest(deliveries) as id where (id in (table wanted)) is true) offset 0) as own (kept)
    where lowest < $1 and cardinality(kept) < cardinality(deliveries)
    limit $2
)
delete from {schema}.payloads p
using expired
where p.number = any (array(select number from expired)) and p.number = expired.number
returning kept, case when kept <> '{}' then bundle end

-- Deletes the keys of a page of the events that were filed before $1, and gives how far it got. An event with an open
-- quarantine entry is filed anew instead, and given too, as the search index has to have it again.
with page as (
    select filed_at, received_at, event_key, {schema}.slot(event_id, event_key) as slot,
        exists (select from {schema}.quarantine q where q.event_key = h.event_key and closed_at is null offset 0) as stays
    from {schema}.event_history h
    where filed_at < $1 and received_at > coalesce($2, '-infinity')
    order by received_at
    fetch first ($3) rows with ties
), gone as (
    delete from {schema}.keys where slot = any (array(select slot from page where not stays)) and filed_at < $1
), later as (
    delete from {schema}.later_deliveries where event_key = any (array(select event_key from page where not stays))
), kept as (
    update {schema}.keys set filed_at = $4 where slot = any (array(select slot from page where stays))
), moved as (
    update {schema}.event_history set filed_at = $4
    where filed_at < $1 and received_at = any (array(select received_at from page where stays))
        and event_key = any (array(select event_key from page where stays))
    returning received_at, event_key, event_id, object_id, subject_key, cause_key, account, event_type, source
)
select (select max(received_at) from page), (select json_agg(moved) from moved)

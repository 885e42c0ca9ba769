with events as (
    delete from {schema}.events
    where event_key = any (array(
        select event_key from {schema}.events e
        where received_at < $1 and not exists (select from {schema}.quarantine where event_key = e.event_key and closed_at is null)
        limit $2 for update skip locked
    ))
    returning event_key
), later as (
    delete from {schema}.later_deliveries where event_key = any (array(table events))
), quarantine as (
    delete from {schema}.quarantine
    where delivery_id = any (array(select delivery_id from {schema}.quarantine where closed_at < $1 limit $2 for update skip locked))
    returning delivery_id
), unusable as (
    delete from {schema}.later_deliveries where delivery_id = any (array(table quarantine))
), fetches as (
    delete from {schema}.fetches where state <> 'running' and created_at < $1 and reconciliation is null
), reconciliations as (
    delete from {schema}.reconciliations where until < $1
), replays as (
    delete from {schema}.replays where finished_at < $1
)
select greatest((select count(*) from events), (select count(*) from quarantine))

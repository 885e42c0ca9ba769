with quarantine as (
    delete from {schema}.quarantine
    where delivery_id = any (array(select delivery_id from {schema}.quarantine where closed_at < $1 limit $2 for update skip locked))
    returning 1
), unusable as (
    delete from {schema}.later_deliveries d
    where event_key is null and received_at < $1
        and not exists (select from {schema}.quarantine q where q.delivery_id = d.delivery_id offset 0)
), fetches as (
    delete from {schema}.fetches where state <> 'running' and created_at < $1 and reconciliation is null
), reconciliations as (
    delete from {schema}.reconciliations where until < $1
), replays as (
    delete from {schema}.replays where finished_at < $1
)
select count(*) from quarantine

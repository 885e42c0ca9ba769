-- Empties whatever can quote these events, and ends their unfinished work. Gives the numbers of actions, of those that
-- are running and of those that may have reached the destination, and their resources.
with found as (
    select effect_key, state, in_doubt, resource
    from {schema}.actions
    where effect_key = any (array(
        select unnest(actions) from {schema}.receipts where event_key = any ($1)
        union select effect_key from {schema}.replay_actions where event_key = any ($1)
        union select effect_key from {schema}.actions where event_key = any ($1) and finished_at is null
    )) and event_key = any ($1)
    order by effect_key
    for update
), idle as (
    update {schema}.actions
    set reason = 'its subject was erased', change = null, destination_id = null, due_at = null,
        state = case when finished_at is null then 'dismissed' else state end, finished_at = coalesce(finished_at, now())
    where effect_key = any (array(select effect_key from found where state <> 'running'))
    returning effect_key
), contents as (
    delete from {schema}.contents where effect_key = any (array(table idle))
), attempts as (
    update {schema}.attempts set detail = null, late_report = null where effect_key = any (array(table idle))
), receipts as (
    update {schema}.receipts set reason = 'its subject was erased' where event_key = any ($1) and outcome = 'failed'
), replays as (
    update {schema}.replay_actions set reason = null where event_key = any ($1)
)
select count(*), count(*) filter (where state = 'running'), count(*) filter (where state = 'done' or in_doubt),
    coalesce(array_agg(distinct resource) filter (where resource is not null), '{}')
from found

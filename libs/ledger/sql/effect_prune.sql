with actions as (
    delete from {schema}.actions
    where effect_key = any (array(
        select effect_key from {schema}.actions where created_at < $1 and finished_at < $1 limit $2 for update skip locked
    ))
    -- An action that a replay withdrew was never done, so its key stays free.
    returning effect_key, finished_at, has_business_key and not (state = 'dismissed' and starts_with(reason, 'withdrawn by')) as is_spent
), kept as (
    insert into {schema}.spent_keys select effect_key, finished_at from actions where is_spent on conflict do nothing
), attempts as (
    delete from {schema}.attempts where effect_key = any (array(select effect_key from actions))
), receipts as (
    -- A receipt stays as long as an action that it points at.
    delete from {schema}.receipts
    where event_key = any (array(
        select event_key from {schema}.receipts r
        where claimed_at < $1
            and not exists (select from {schema}.actions a where a.effect_key = any (r.actions) and a.event_key = r.event_key)
        limit $2 for update skip locked
    ))
    returning 1
), replays as (
    delete from {schema}.replay_receipts
    where ctid = any (array(select ctid from {schema}.replay_receipts where claimed_at < $1 limit $2 for update skip locked))
    returning 1
)
select greatest((select count(*) from actions), (select count(*) from receipts), (select count(*) from replays))

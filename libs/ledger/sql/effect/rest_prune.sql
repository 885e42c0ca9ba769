with replays as (
    delete from {schema}.replay_receipts
    where ctid = any (array(select ctid from {schema}.replay_receipts where claimed_at < $1 limit $2 for update skip locked))
    returning 1
), requests as (
    delete from {schema}.requests where created_at < $1 and (request is null or is_dry_run)
)
select count(*) from replays

with old as (
    delete from {schema}.format_1_spent_keys where ctid >= $1::tid and ctid < $2::tid returning *
)
insert into {schema}.keys as stored (slot, filed_at, kept_since)
select effect_key, finished_at, finished_at from old
on conflict (slot) do update set kept_since = excluded.kept_since

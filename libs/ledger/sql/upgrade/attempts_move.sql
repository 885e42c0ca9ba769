with old as (
    delete from {schema}.format_1_attempts where ctid >= $1::tid and ctid < $2::tid returning *
)
insert into {schema}.attempts (effect_key, number, lease, started_at, finished_at, outcome, detail, late_report, filed_at)
select effect_key, number, lease, started_at, finished_at, outcome, detail, late_report, finished_at from old

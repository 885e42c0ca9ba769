-- The events $3 are about the subjects $4.
with taken as (
    delete from {schema}.format_1_receipts where ctid >= $1::tid and ctid < $2::tid returning *
), old as (
    select *, claimed_at + (row_number() over (partition by claimed_at) - 1) * interval '1 microsecond' as filed_at
    from taken
    left join unnest($3, $4) as about (event_key, subject_key) using (event_key)
), keys as (
    insert into {schema}.keys (slot, filed_at) select {schema}.slot(event_id, event_key), filed_at from old
)
insert into {schema}.history (
    filed_at, event_key, source, event_id, subject_key, fingerprint, claimed_at, outcome, actions, receipt_reason, receipt_reason_data
)
select filed_at, event_key, source, event_id, subject_key, fingerprint, claimed_at, outcome, actions, reason,
    case when reason is not null then json_build_object('code', 'uncoded', 'detail', reason) end
from old

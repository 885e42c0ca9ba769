-- The events $1, received at the times $3, are those of the subject $2.
with entries as (
    update {schema}.quarantine set closed_at = coalesce(closed_at, now()), reason = 'erased'
    where event_key = any ($1) or subject_key = $2
    returning delivery_id
), events as (
    update {schema}.event_history set object_id = null where received_at = any ($3) and subject_key = $2 returning delivery_id
), samples as (
    update {schema}.replays set progress = jsonb_set(progress, '{samples}', '[]')
    where exists (select from jsonb_array_elements(progress -> 'samples') sample where (sample ->> 'event_key')::uuid = any ($1))
)
select array(table entries union all table events), (select count(*) from entries)

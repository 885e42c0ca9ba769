-- Only finished actions are left. The events $3 are about the subjects $4. Format 1 had no state `withdrawn`: it was a
-- dismissal whose reason began with that word. It gives what the search index needs.
with taken as (
    delete from {schema}.format_1_actions where ctid >= $1::tid and ctid < $2::tid returning *
), old as (
    select taken.*, coalesce(source, '') as source, coalesce(event_id, '') as event_id, subject_key,
        state = 'dismissed' and starts_with(reason, 'withdrawn by') as is_withdrawn,
        finished_at + (row_number() over (partition by finished_at) - 1) * interval '1 microsecond' as filed_at
    from taken
    left join unnest($3, $4) as about (event_key, subject_key) using (event_key)
    left join lateral (select source, event_id from {schema}.format_1_receipts r where r.event_key = taken.event_key offset 0) receipt on true
), keys as (
    insert into {schema}.keys (slot, filed_at, kept_since)
    select case when has_business_key then effect_key else {schema}.slot(event_id, effect_key) end, filed_at,
        case when has_business_key and not is_withdrawn then filed_at end
    from old
), subjects as (
    insert into {schema}.subjects (subject_key, resource)
    select subject_key, resource from old where subject_key is not null and resource is not null
    on conflict do nothing
), history as (
    insert into {schema}.history (
        filed_at, event_key, source, event_id, subject_key, effect_key, resource, created_at, first_attempt_at, finished_at,
        rule_version, version, attempts, redone, has_business_key, is_replayed, in_doubt, has_redo, state, rule, revision, reason,
        reason_data, owner, destination_id, change
    )
    select filed_at, event_key, source, event_id, subject_key, effect_key, resource, created_at, first_attempt_at, finished_at,
        rule_version, 0, attempts, redone, has_business_key, is_replayed, in_doubt,
        redone > 0 or effect_key in (select subject from {schema}.decisions where decision = 'redo' and subject is not null),
        case when is_withdrawn then 'withdrawn' else state end, rule, revision, reason,
        case when reason is not null then json_build_object('code', 'uncoded', 'detail', reason) end, owner, destination_id, change::text
    from old
)
select effect_key, filed_at from old where not has_business_key

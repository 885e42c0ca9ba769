-- Deletes the keys of a page of the rows that were filed before $1, and gives how far it got. Business keys stay. The
-- receipt of an event that has work left is filed anew.
with page as (
    select filed_at, event_key, source, event_id, subject_key, fingerprint, claimed_at, outcome, listed as actions, receipt_reason,
        receipt_reason_data, {schema}.slot(event_id, event_key) as event_slot,
        case when has_business_key then effect_key else {schema}.slot(event_id, effect_key) end as action_slot,
        outcome is not null and exists (
            select from {schema}.work w where w.effect_key = any (listed) and w.event_key = h.event_key offset 0
        ) as stays
    from {schema}.history h, lateral (select coalesce(actions, array[effect_key])) as its (listed)
    where filed_at < $1 and filed_at > coalesce($2, '-infinity')
    order by filed_at
    fetch first ($3) rows with ties
), gone as (
    delete from {schema}.keys
    where slot = any (array(select event_slot from page where outcome is not null and not stays union all select action_slot from page))
        and filed_at <= (select max(filed_at) from page) and kept_since is null
        and slot <> all (array(select event_slot from page where stays))
), kept as (
    update {schema}.keys set filed_at = $4
    where slot = any (array(select event_slot from page where stays)) and filed_at <= (select max(filed_at) from page)
    returning slot
), carried as (
    insert into {schema}.history (
        filed_at, event_key, source, event_id, subject_key, fingerprint, claimed_at, outcome, actions, receipt_reason,
        receipt_reason_data
    )
    select distinct on (event_key) $4, event_key, source, event_id, case when outcome = 'failed' then subject_key end, fingerprint,
        claimed_at, outcome, actions, receipt_reason, receipt_reason_data
    from page
    where stays and event_slot = any (array(table kept))
    order by event_key, filed_at desc
)
select max(filed_at), null::json from page

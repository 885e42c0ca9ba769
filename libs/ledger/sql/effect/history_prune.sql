-- Deletes the keys of a page of the rows that were filed before $1, and gives how far it got. Business keys stay. The
-- receipt of an event that has work left is filed anew.
with page as (
    select filed_at, event_key, effect_key, source, event_id, subject_key, fingerprint, claimed_at, outcome, listed as actions,
        receipt_reason, receipt_reason_data,
        outcome is not null and exists (
            select from {schema}.work w where w.effect_key = any (listed) and w.event_key = h.event_key offset 0
        ) as stays
    from {schema}.history h, lateral (select coalesce(actions, array[effect_key])) as its (listed)
    where filed_at < $1 and filed_at > coalesce($2, '-infinity')
    order by filed_at
    fetch first ($3) rows with ties
), gone as (
    delete from {schema}.keys
    where key = any (array(select event_key from page where outcome is not null and not stays union all select effect_key from page))
        and filed_at <= (select max(filed_at) from page) and kept_since is null
        and key <> all (array(select event_key from page where stays))
), kept as (
    update {schema}.keys set filed_at = $4
    where key = any (array(select event_key from page where stays)) and filed_at <= (select max(filed_at) from page)
    returning key
), carried as (
    insert into {schema}.history (
        filed_at, event_key, source, event_id, subject_key, fingerprint, claimed_at, outcome, actions, receipt_reason,
        receipt_reason_data
    )
    select distinct on (event_key) $4, event_key, source, event_id, case when outcome = 'failed' then subject_key end, fingerprint,
        claimed_at, outcome, actions, receipt_reason, receipt_reason_data
    from page
    where stays and event_key = any (array(table kept))
    order by event_key, filed_at desc
)
select max(filed_at), null::json from page

-- A poll has only events that were fetched, so for it those count.
select exists (select from {schema}.manifest_history where migrated_at < $2 and manifest -> 'names' @> $4)
    and not exists (
        select from {schema}.counts
        where source = $1 and source <> '' and minute >= date_trunc('minute', $2) and what = 'first'
            and case when $3 then last_at else last_pushed_at end > $2
    )

with recalled as (
    insert into {schema}.decisions (at, actor, decision, subject, note)
    select $1, $2, $3, subject, 'read back after a restore, without its note'
    from (values (1)) one left join unnest($4) subject on true
    where not exists (select from {schema}.decisions where at = $1 and actor = $2 and decision = $3)
    returning 1
)
select exists (table recalled)

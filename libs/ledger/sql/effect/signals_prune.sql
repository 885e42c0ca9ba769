-- Deletes signals that nothing has given since $1. One that an action still listens for counts as given at $3.
with old as (
    select signal, exists (
        select from {schema}.listeners l
        where l.signal = s.signal and exists (select from {schema}.work w where w.effect_key = l.effect_key offset 0)
    ) as stays
    from {schema}.signals s
    where updated_at < $1
    limit $2 for update skip locked
), kept as (
    update {schema}.signals set updated_at = $3 where signal = any (array(select signal from old where stays))
), gone as (
    delete from {schema}.signals where signal = any (array(select signal from old where not stays))
), listeners as (
    delete from {schema}.listeners where signal = any (array(select signal from old where not stays))
)
select count(*) from old

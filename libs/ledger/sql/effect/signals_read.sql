-- The locked signals, and for those in $1 their listeners. `is_fresh` is as for resources.
(
    select json_agg(json_build_object(
        'key', signal, 'heard', heard,
        'is_fresh', turn = coalesce((select turn + 1 from {schema}.signals old where old.signal = listened.signal), 0),
        'actions', array(
            select effect_key from {schema}.listeners l
            where turn > 0 and listened.signal = any ($1) and l.signal = listened.signal
                and exists (select from {schema}.work w where w.effect_key = l.effect_key offset 0)
            order by 1
        )
    ))
    from listened
) as signals

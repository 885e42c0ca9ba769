-- Locks the signals $1, making any that is missing.
listened as (
    insert into {schema}.signals as s (signal)
    select distinct unnest($1) order by 1
    on conflict (signal) do update set turn = s.turn + 1
    returning signal, turn, heard
)

-- The subscriptions whose grant says something else. One that was written after the listing began may be the newer.
select null::uuid, id, detail
from unnest($3, $4) as listed (id, state)
left join lateral (select * from {schema}.grants where grant_id = id and tenant = $1 offset 0) g on true
cross join lateral (
    select state ->> 'status' in ('active', 'trialing', 'past_due') as gives_access
) theirs
cross join lateral (
    select case
        when g.updated_at > $2 then null
        when g.status is null then case when gives_access then 'it is ' || (state ->> 'status') || ', and has no grant' end
        when g.status <> state ->> 'status' then 'it is ' || (state ->> 'status') || ', but its grant is ' || g.status
        when not gives_access then null
        when not to_jsonb(g.items) @> (state -> 'prices') then 'it has other prices than its grant'
        when g.period_end is distinct from (state ->> 'period_end')::timestamptz then 'its period ends at another time than its grant'
    end as detail
) verdict
where detail is not null

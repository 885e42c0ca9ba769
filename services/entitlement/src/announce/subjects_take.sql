-- Takes up to $1 touched grants, and as many subjects whose access has lapsed. It gives each subject that they concern, with the
-- access that it has and the access that was announced.
with taken as (
    delete from {schema}.touched
    where number = any (array(select number from {schema}.touched order by number limit $1))
    returning *
), lapsed as (
    select * from {schema}.announced where expires_at <= now() order by expires_at limit $1
), concerned as (
    select t.number, t.tenant, holder.subject, t.reason, t.is_quiet, t.lineage
    from taken t, lateral (
        select tenant, grant_id, customer, subject from {schema}.grants where grant_id = t.target
        union all
        select tenant, grant_id, customer, subject from {schema}.grants where customer = t.target
        union all
        select tenant, grant_id, customer, subject from {schema}.grants where lines ? t.target and lines is not null
        union all
        select tenant, grant_id, customer, subject from {schema}.grants
        where t.target like '% chargeback' and grant_id = left(t.target, -length(' chargeback'))
        offset 0
    ) g, lateral (
        select g.customer
        union
        select g.subject
        union
        select subject from {schema}.links where target = g.grant_id and tenant = t.tenant
        union
        select subject from {schema}.links where target = g.customer and tenant = t.tenant
        union
        select subject from {schema}.announced where grants @> array[md5(g.grant_id)::uuid] and tenant = t.tenant
    ) holder (subject)
    where g.tenant = t.tenant and holder.subject is not null
    union all
    select 0, tenant, subject, 'expired', false, lineage from lapsed
), subjects as (
    -- A backfill or a change of configuration must not lead to mail, so those count before other causes.
    select distinct on (tenant, subject) *, md5(json_build_array(tenant, subject)::text)::uuid as key
    from concerned
    order by tenant, subject, reason is not null, not is_quiet, number desc
)
select (select count(*) from taken) = $1 or (select count(*) from lapsed) = $1, (
    select json_agg(json_build_object(
        'tenant', s.tenant, 'subject', s.subject, 'reason', s.reason, 'is_by_time', s.number = 0, 'lineage', s.lineage,
        'customer', coalesce(held.customer, old.customer), 'grants', coalesce(held.grants, '{}'),
        'features', coalesce(access.features, '{}'), 'expires_at', access.expires_at,
        'before', coalesce(old.features, '{}'), 'fact_id', old.fact_id, 'fact_at', old.fact_at
    ))
    from subjects s
    left join lateral (select * from {schema}.announced where key = s.key offset 0) old on true
    cross join lateral (
        select array_agg(feature) as features, min(expires_at) as expires_at
        from {schema}.entitlements where tenant = s.tenant and subject = s.subject
    ) access
    cross join lateral (
        select array_agg(md5(grant_id)::uuid) as grants,
            (array_agg(customer order by active desc, updated_at desc) filter (where customer is not null))[1] as customer
        from {schema}.holdings h,
            lateral (select customer from {schema}.grants g where g.grant_id = h.grant_id and g.tenant = h.tenant limit 1) g
        where tenant = s.tenant and subject = s.subject
    ) held
)

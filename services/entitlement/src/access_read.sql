select
    array(select feature from {schema}.entitlements where tenant = $1 and subject = $2 order by feature),
    (
        select coalesce(
            jsonb_agg(
                jsonb_build_object('id', grant_id, 'status', status, 'active', active, 'items', items, 'updated_at', updated_at)
                order by grant_id
            ),
            '[]'
        )
        from {schema}.grants
        where tenant = $1 and subject = $2
    )

select jsonb_build_object(
    'features', coalesce(jsonb_agg(feature order by feature), '[]'),
    -- When this answer next changes by itself.
    'expires_at', to_char(min(expires_at) at time zone 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS"Z"'),
    'grants', (
        select coalesce(
            jsonb_agg(
                jsonb_build_object(
                    'id', grant_id, 'status', status, 'active', active, 'items', items, 'note', note,
                    'expires_at', to_char(h.expires_at at time zone 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS"Z"')
                )
                order by grant_id
            ),
            '[]'
        )
        from {schema}.holdings h
        where tenant = $1 and subject = $2
    )
)
from {schema}.entitlements
where tenant = $1 and subject = $2

insert into {schema}.announced (key, tenant, subject, customer, features, grants, expires_at, fact_id, fact_at, lineage)
select md5(json_build_array(tenant, subject)::text)::uuid, *
from jsonb_to_recordset($1) as new (
    tenant text, subject text, customer text, features text[], grants uuid[], expires_at timestamptz, fact_id uuid,
    fact_at timestamptz, lineage json
)
on conflict (key) do update
set customer = excluded.customer, features = excluded.features, grants = excluded.grants, expires_at = excluded.expires_at,
    fact_id = excluded.fact_id, fact_at = excluded.fact_at, lineage = excluded.lineage

with verified as (
    update {schema}.recovery set verified = $1 where $1 = {schema}.incarnation() returning 1
)
update {schema}.restores set finished_at = now(), in_doubt = $2 where finished_at is null and exists (table verified)

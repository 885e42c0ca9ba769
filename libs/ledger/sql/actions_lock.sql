from {schema}.actions a
left join {schema}.contents c using (effect_key)
where a.effect_key = any ($1 || array(select effect_key from {schema}.actions where event_key = any ($2) and finished_at is null))
order by a.effect_key
for update of a

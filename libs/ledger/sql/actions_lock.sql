from {schema}.actions a
left join {schema}.contents c using (effect_key)
where a.effect_key = $1
for update of a

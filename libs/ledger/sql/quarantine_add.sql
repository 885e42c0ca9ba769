insert into {schema}.quarantine (delivery_id, event_key, fingerprint, received_at, source, event_id, event_type, reason, subject_key)
select * from unnest($1, $2, $3, $4, $5, $6, $7, $8, $9)
order by 2, 3, 1
on conflict do nothing
returning delivery_id

-- Events that the application has committed, and the broker has not yet acknowledged.
create table {schema}.outbox (
    number bigint generated always as identity primary key,
    created_at timestamptz not null default clock_timestamp(),
    event_id text not null,
    body text not null
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);

-- Gives the event's ID. It runs as its owner, so a caller needs only `usage` on this schema.
create function {schema}.publish(type text, data jsonb, idempotency_key text default null) returns text
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    id text := coalesce(idempotency_key, gen_random_uuid()::text);
    event text := jsonb_build_object('type', type, 'data', data);
begin
    if coalesce(type, '') = '' then
        raise exception 'an event needs a type';
    elsif id !~ '^[^[:space:][:cntrl:]"]([^[:cntrl:]]*[^[:space:][:cntrl:]"])?$' or octet_length(id) > 1024 then
        raise exception 'an idempotency key is one line of 1 to 1024 bytes, with no space or quote at its ends';
    elsif octet_length(event) > 524288 then
        raise exception 'an event in the outbox can have at most 512 KiB';
    end if;
    insert into {schema}.outbox (event_id, body) values (id, event);
    return id;
end
$$;

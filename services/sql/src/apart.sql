-- Runs the statement for each list of parameters, and undoes only those that fail or that lack the row that they need. It gives
-- the place, the number of rows and any error of each list that has not changed exactly one row.
--
-- A subtransaction for each would slow every other session down, so they go in runs. A run that meets a failure is made again
-- without it.
--
-- Lists that have the same number in `targets` are for the same row, so once one has found that locked, the rest are not tried.
-- If `yields`, it fails with HL001 on meeting so many locks that another batch is likely to hold them.
create or replace function {function}_apart(batch jsonb, needs_row boolean[], targets integer[], may_wait boolean, yields boolean)
returns table (list integer, rows bigint, code text, message text) language plpgsql as $hooklatch$
declare
    size integer := jsonb_array_length(batch);
    -- A list that has failed has -1, and one that was not tried -2.
    counts bigint[] := array_fill(0, array[size]);
    failed integer[] := '{}';
    codes text[] := '{}';
    messages text[] := '{}';
    locked integer[] := '{}';
    lock_message text;
    put_off integer := 0;
    place integer;
    changed bigint;
begin
    -- New events wait behind this batch, so only a retry has time to wait for a lock, and only once.
    if not may_wait then
        perform set_config('lock_timeout', '1ms', true);
    end if;
    for start in 1 .. size by 16 loop
        loop
            begin
                for number in start .. least(start + 15, size) loop
                    continue when counts[number] = -1;
                    if targets[number] = any (locked) then
                        counts[number] := -2;
                        continue;
                    end if;
                    place := number;
                    -- An expression that has raised an error is slow for the rest of the transaction, so there are two.
                    if lock_message is null then
                        changed := {function}(batch -> (number - 1));
                    else
                        changed := {function}(batch -> (number - 1));
                    end if;
                    counts[number] := changed;
                    if changed = 0 and needs_row[number] then
                        raise sqlstate 'HL000';
                    end if;
                end loop;
                exit;
            exception when others then
                counts[place] := -1;
                failed := failed || place;
                codes := codes || sqlstate;
                messages := messages || sqlerrm;
                if sqlstate = '55P03' then
                    perform set_config('lock_timeout', '1ms', true);
                    locked := locked || targets[place];
                    lock_message := sqlerrm;
                    put_off := put_off + cardinality(array_positions(targets, targets[place]));
                    if yields and (cardinality(locked) > 3 or put_off > 8 + size / 8) then
                        raise sqlstate 'HL001';
                    end if;
                end if;
            end;
        end loop;
    end loop;
    return query
        select tried.number::integer, greatest(tried.count, 0),
            case when tried.count = -2 then '55P03' else codes[array_position(failed, tried.number::integer)] end,
            case when tried.count = -2 then lock_message else messages[array_position(failed, tried.number::integer)] end
        from unnest(counts) with ordinality as tried (count, number)
        where tried.count <> 1;
end
$hooklatch$

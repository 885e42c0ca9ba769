-- Runs the statement for each list of parameters, and undoes only those that fail or that lack the row that they need. It gives
-- for each the number of rows, and the code and message of its error.
--
-- A subtransaction for each would slow every other session down, so they go in runs. A run that meets a failure is made again
-- without it.
create or replace function {function}_apart(batch jsonb, needs_row boolean[], is_retry boolean)
returns table (rows bigint, code text, message text) language plpgsql as $hooklatch$
declare
    size integer := jsonb_array_length(batch);
    counts bigint[] := array_fill(0, array[size]);
    codes text[] := array_fill(null::text, array[size]);
    messages text[] := codes;
    place integer;
begin
    -- New events wait behind this batch, so only a retry has time to wait for a lock, and only once.
    if not is_retry then
        perform set_config('lock_timeout', '1ms', true);
    end if;
    for start in 1 .. size by 16 loop
        loop
            begin
                for number in start .. least(start + 15, size) loop
                    continue when codes[number] is not null;
                    place := number;
                    counts[number] := {function}(batch -> (number - 1));
                    if counts[number] = 0 and needs_row[number] then
                        raise sqlstate 'HL000';
                    end if;
                end loop;
                exit;
            exception when others then
                codes[place] := sqlstate;
                messages[place] := sqlerrm;
                if sqlstate = '55P03' then
                    perform set_config('lock_timeout', '1ms', true);
                end if;
            end;
        end loop;
    end loop;
    return query select * from unnest(counts, codes, messages);
end
$hooklatch$

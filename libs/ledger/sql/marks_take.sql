delete from {schema}.marks
where number = any (array(
    select number
    from (
        select number, sum(size) over (order by number) - size as before
        from (select number, octet_length(body) as size from {schema}.marks order by number limit 1000 for update skip locked) oldest
    ) sized
    where before < 1000000
))
returning body

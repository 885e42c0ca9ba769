select date_bin(make_interval(secs => $2), minute, 'epoch') as at, what, sum(count)::bigint as count
from {schema}.counts
where minute >= date_trunc('minute', $1)
group by 1, 2
order by 1, 2

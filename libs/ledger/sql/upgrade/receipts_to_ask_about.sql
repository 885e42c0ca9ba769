select event_key from {schema}.format_1_receipts where ctid >= $1::tid and ctid < $2::tid and outcome = 'failed'

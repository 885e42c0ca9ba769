create table public.orders (
    id bigint primary key,
    shop text not null,
    total numeric not null,
    updated_at timestamptz not null,
    lines jsonb not null
);

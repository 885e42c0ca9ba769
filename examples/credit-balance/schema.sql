create table public.accounts (
    customer text primary key,
    credits bigint not null default 0
);
insert into public.accounts (customer) values ('cus_example');

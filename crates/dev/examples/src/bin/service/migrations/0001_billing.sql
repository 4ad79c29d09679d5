create table invoices (
  id      bigint generated always as identity primary key,
  tenant  text not null,
  cents   bigint not null check (cents > 0),
  is_paid boolean not null default false
);

-- A projection of the invoice events.
create table balances (tenant text primary key, cents bigint not null);

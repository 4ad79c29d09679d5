-- Format 1, for PostgreSQL 14 or later. Apply it in one transaction.
--
-- Applications call `publish` and read the views at the end. Everything else belongs to the library.

do $$ begin
  -- "if not exists" would need the right to create schemas even where an administrator has made this one.
  if to_regnamespace('sendoff') is null then create schema sendoff; end if;
end $$;

create table sendoff.format_version (
  version    integer primary key,
  applied_at timestamptz not null default now()
);
insert into sendoff.format_version values (1);

------------------------------------------------------------------------------------------------------------------------
-- The log
--
-- Ids are drawn before the commit, so they cannot serve as a cursor. Readers seal instead: they find the events whose
-- transactions have ended since the last seal, and append a row that gives those the next positions.
------------------------------------------------------------------------------------------------------------------------

-- Every publish pays for each index here, so there are only two.
create table sendoff.event (
  id             bigint generated always as identity primary key,
  xid            xid8 not null default pg_current_xact_id(),
  stored_at      timestamptz not null default clock_timestamp(),
  published_at   timestamptz not null,
  deliver_at     timestamptz,
  event_id       uuid not null,
  schema_version integer not null,
  event_type     text not null,
  source         text not null,
  key            text,
  aggregate_type text,
  aggregate_id   text,
  tenant_id      text,
  metadata       text,          -- a JSON object; null for {}
  payload        text not null  -- JSON, byte for byte
);
create index event_xid on sendoff.event (xid);

create table sendoff.seal (
  last_position bigint primary key,
  size          bigint not null,
  max_id        bigint not null,           -- of this seal and all before it
  id_floor      bigint not null,           -- the xids of events at or below it belong to another cluster
  sealed_at     timestamptz not null,      -- never falls
  sealed_by     xid not null default pg_current_xact_id()::xid,  -- differs from xmin in a restored copy
  widest        integer not null,          -- the bytes of its largest event
  ids           int8multirange not null,   -- in id order, these take the `size` positions up to `last_position`
  unseen        int8multirange not null    -- the transactions that had not ended
);
create index seal_max_id on sendoff.seal (max_id);

-- It has seen nothing, so that events published in this very transaction are found.
insert into sendoff.seal values (0, 0, 0, 0, now(), default, 0, '{}', '{[0,)}');
-- Under a savepoint xmin is not the id of the transaction, which would look like a restore.
update sendoff.seal set sealed_by = xmin;

-- One row. Pruning locks it, and so does whatever moves a consumer back.
create table sendoff.retention (
  only_row boolean primary key default true check (only_row),
  pruned   bigint not null
);
insert into sendoff.retention values (true, 0);

-- Stands in for an index on event_id, at four bytes an event. Block n covers the 8192 positions above n * 8192.
create table sendoff.fingerprint (
  block  bigint primary key,
  hashes bytea not null
);
alter table sendoff.fingerprint alter hashes set storage external;

-- Reads only the headers of the values, however large they are.
create function sendoff.size_of(metadata text, payload text) returns integer language sql immutable as $$
  select coalesce(octet_length(metadata), 0) + octet_length(payload)
$$;

create function sendoff.head() returns bigint language plpgsql stable as $$
begin
  return (select last_position from sendoff.seal order by last_position desc limit 1);
end $$;

-- The first `_count` kept positions above `_after`, as runs of ids from `low` up to but excluding `high`.
-- The position of an event is its id plus `shift`.
create function sendoff.spans(_after bigint, _count bigint)
returns table (low bigint, high bigint, shift bigint) language plpgsql stable rows 10 as $$
declare
  _run record;
  _passed bigint;
  _low bigint;
  _high bigint;
begin
  _after := greatest(_after, (select pruned from sendoff.retention where only_row));
  for _run in
    select unnest(s.ids) as ids, s.last_position - s.size as before
    from (select * from sendoff.seal where last_position > _after order by last_position offset 0) s
  loop
    exit when _count <= 0;
    _passed := coalesce(_passed, _run.before) + upper(_run.ids) - lower(_run.ids);
    continue when _passed <= _after;
    _low := greatest(lower(_run.ids), upper(_run.ids) - (_passed - _after));
    _high := _low + least(upper(_run.ids) - _low, _count);
    _count := _count - (_high - _low);
    -- Joining neighbours makes a thousand seals of one event as cheap to scan as one seal of a thousand.
    if _low = high then
      high := _high;
    else
      if low is not null then return next; end if;
      low := _low;
      high := _high;
      shift := _passed + 1 - upper(_run.ids);
    end if;
  end loop;
  if low is not null then return next; end if;
end $$;

-- The events of those spans, in order. The planner inlines it, so rows stream straight from the index.
create function sendoff.entries(_after bigint, _count bigint)
returns table (
  log_position bigint, starts_span boolean, outbox_id bigint, stored_at timestamptz, event_id uuid, event_type text,
  source text, published_at timestamptz, schema_version integer, key text, aggregate_type text, aggregate_id text,
  tenant_id text, deliver_at timestamptz, metadata text, payload text
) language sql stable as $$
  select e.id + s.shift, e.id = s.low, e.id, e.stored_at, e.event_id, e.event_type, e.source, e.published_at,
         e.schema_version, e.key, e.aggregate_type, e.aggregate_id, e.tenant_id, e.deliver_at, e.metadata, e.payload
  from sendoff.spans(_after, _count) s,
       lateral (select * from sendoff.event where id >= s.low and id < s.high order by id offset 0) e
$$;

-- How many of those entries it takes to reach `_bytes`.
create function sendoff.fitting(_after bigint, _count bigint, _bytes bigint)
returns bigint language plpgsql stable as $$
declare
  _head bigint := sendoff.head();
begin
  if _after >= _head then return 0; end if;
  _after := greatest(_after, (select pruned from sendoff.retention where only_row));
  _count := least(_count, _head - _after);
  -- Usually the seals show that all of them fit, and no event has to be measured.
  if _bytes >= _count * (
    select max(widest) from sendoff.seal
    where last_position > _after and last_position <= (
      select last_position from sendoff.seal where last_position >= _after + _count order by last_position limit 1)
  ) then
    return _count;
  end if;
  return coalesce((
    select taken
    from (select row_number() over so_far as taken, sum(sendoff.size_of(metadata, payload)) over so_far as bytes
          from sendoff.entries(_after, _count) window so_far as (rows unbounded preceding)) page
    where bytes >= _bytes limit 1
  ), _count);
end $$;

create function sendoff.written_by(_xids int8multirange, _id_floor bigint)
returns table (id bigint, size integer, stored_at timestamptz) language sql stable as $$
  select e.* from unnest(_xids) xids, lateral (
    select id, sendoff.size_of(metadata, payload), stored_at from sendoff.event
    where xid >= lower(xids)::text::xid8 and xid < coalesce(upper(xids), 9223372036854775807)::text::xid8
      and id + 0 > _id_floor  -- "+ 0" keeps the planner off the primary key
    offset 0
  ) e
$$;

-- After a restore from a dump, stored xids mean nothing. Stops publishers for a moment, and returns the highest id.
create function sendoff.fence_restored_events(_max_id bigint) returns bigint language plpgsql
set lock_timeout = '3s' as $$
declare
  _ids regclass := pg_get_serial_sequence('sendoff.event', 'id');
begin
  -- Autovacuum yields only to a wait that outlasts deadlock_timeout, and publishers do not queue behind this one.
  lock table sendoff.event in share update exclusive mode;
  set local lock_timeout = '500ms';
  lock table sendoff.event in share mode;
  _max_id := greatest(_max_id, (select max(id) from sendoff.event));
  -- Logical replication and some copying tools leave sequences behind.
  if coalesce(pg_sequence_last_value(_ids), 0) < _max_id then perform setval(_ids, _max_id); end if;
  return _max_id;
end $$;

-- Gives a position to everything committed before the call. It writes nothing if there is nothing new.
create function sendoff.seal(out pruned bigint, out head bigint, out sealed boolean) language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
declare
  _last record;
  _new record;
  _unseen int8multirange;
  _ended int8multirange;
  _placed int8multirange;
  _now timestamptz;
begin
  if current_setting('transaction_isolation') <> 'read committed' or pg_current_xact_id_if_assigned() is not null then
    raise 'seal() needs a READ COMMITTED transaction of its own' using errcode = 'invalid_transaction_state';
  end if;
  perform pg_advisory_xact_lock('sendoff.seal'::regclass::oid::integer, 0);
  select last_position, max_id, id_floor, sealed_at, unseen, not xmin = sealed_by as restored into _last
  from sendoff.seal order by last_position desc limit 1;
  if _last.restored then
    _last.id_floor := sendoff.fence_restored_events(_last.max_id);
    select range_agg(int8range(low, high)) into _placed from sendoff.spans(0, _last.last_position);
  end if;

  select coalesce(range_agg(int8range(running::text::bigint, running::text::bigint, '[]')), '{}')
         + int8multirange(int8range(pg_snapshot_xmax(pg_current_snapshot())::text::bigint, null))
  into _unseen from pg_snapshot_xip(pg_current_snapshot()) running;
  -- These transactions are over, so each statement below sees the same events of theirs.
  _ended := case when _last.restored then '{[0,)}' else _last.unseen - _unseen end;

  select count(*) as size, min(id) as low, max(id) as high, max(size) as widest into _new
  from sendoff.written_by(_ended, case when _last.restored then 0 else _last.id_floor end)
  where _placed is null or not id <@ _placed;
  head := _last.last_position + _new.size;
  sealed := _new.size > 0;
  _now := greatest(clock_timestamp(), _last.sealed_at);

  if not sealed then
    if _last.restored then
      update sendoff.seal set unseen = _unseen, id_floor = _last.id_floor, sealed_by = default
      where last_position = head;
    end if;
  elsif _new.high - _new.low + 1 = _new.size then
    insert into sendoff.seal
    values (head, _new.size, greatest(_last.max_id, _new.high), _last.id_floor, _now, default, _new.widest,
            int8multirange(int8range(_new.low, _new.high, '[]')), _unseen);
  else
    -- In parts, because a read walks the runs of a seal from its start.
    insert into sendoff.seal (last_position, size, max_id, id_floor, sealed_at, widest, ids, unseen)
    select _last.last_position + part * 1000 + sum(size), sum(size), greatest(_last.max_id, max(upper(run)) - 1),
           _last.id_floor, _now, max(widest), range_agg(run), _unseen
    from (
      select n / 1000 as part, int8range(min(id), max(id), '[]') as run, count(*) as size, max(size) as widest
      from (select id, size, row_number() over (order by id) - 1 as n
            from sendoff.written_by(_ended, case when _last.restored then 0 else _last.id_floor end)
            where _placed is null or not id <@ _placed) numbered
      group by n / 1000, id - n
    ) runs group by part;
  end if;

  for _block in _last.last_position / 8192 .. head / 8192 - 1 loop
    insert into sendoff.fingerprint
    select _block, coalesce(string_agg(int4send(uuid_hash(event_id)), ''::bytea), '')
    from sendoff.entries(_block * 8192::bigint, 8192);
  end loop;

  -- A position must be durable before anyone relies on it.
  if sealed and current_setting('synchronous_commit') = 'off' then
    perform set_config('synchronous_commit', 'local', true);
  end if;
  select r.pruned into pruned from sendoff.retention r where only_row;
end $$;

-- The position of a sealed event. Its seal is the first to reach its id or, after a late commit, one soon after.
create function sendoff.position_of(_id bigint) returns table (log_position bigint) language sql stable as $$
  select s.last_position - (select sum(upper(run) - greatest(lower(run), _id))::bigint - 1
                            from unnest(s.ids) run where upper(run) > _id)
  from (select last_position, ids from sendoff.seal where max_id >= _id and ids @> _id order by max_id limit 1) s
$$;

-- The ids of the sealed events that carry `_event_id`.
create function sendoff.ids_of(_event_id uuid) returns bigint[] language sql stable as $$
  select array(
    select distinct e.outbox_id
    from (select block from sendoff.fingerprint where position(int4send(uuid_hash(_event_id)) in hashes) > 0
          union all select sendoff.head() / 8192) candidate,
         sendoff.entries(candidate.block * 8192, 8192) e
    where e.event_id = _event_id)
$$;

create function sendoff.position_before(_time timestamptz) returns bigint language plpgsql stable as $$
declare
  _head bigint := sendoff.head();
  _low bigint := (select pruned from sendoff.retention where only_row);
  _high bigint := _head;
  _seal record;
begin
  -- An event is stored before it is sealed, so the seals made before `_time` can be passed over.
  while _low < _high loop
    select last_position, sealed_at into _seal
    from sendoff.seal where last_position > (_low + _high) / 2 order by last_position limit 1;
    if _seal.sealed_at < _time then _low := _seal.last_position; else _high := (_low + _high) / 2; end if;
  end loop;
  return coalesce((select log_position - 1 from sendoff.entries(_low, _head) where stored_at >= _time limit 1), _head);
end $$;

------------------------------------------------------------------------------------------------------------------------
-- Publishing from SQL
------------------------------------------------------------------------------------------------------------------------

create function sendoff.refuse_text(_field text, _value text, _limit integer) returns boolean language plpgsql as $$
begin
  if coalesce(_value, '') = '' then
    raise '% must not be empty', _field using errcode = 'invalid_parameter_value';
  end if;
  raise '% has % characters; the limit is %', _field, length(_value), _limit using errcode = 'invalid_parameter_value';
end $$;

create function sendoff.check_text(_field text, _value text, _limit integer) returns boolean language sql as $$
  select case when _value = '' or length(_value) > _limit then sendoff.refuse_text(_field, _value, _limit) end
$$;

-- Returns the text without the white space around it.
create function sendoff.checked_json(_field text, _value text, _limit integer) returns text language plpgsql as $$
declare
  _parsed json;
begin
  _value := btrim(_value, E' \t\r\n');
  if octet_length(_value) > _limit then
    raise '% has % bytes; the limit is %', _field, octet_length(_value), _limit
      using errcode = 'invalid_parameter_value';
  end if;
  begin
    _parsed := coalesce(_value, '')::json;
  exception when invalid_text_representation then
    -- The original error would quote the text in the server's log.
    raise '% is not valid JSON', _field using errcode = 'invalid_parameter_value';
  end;
  return _value;
end $$;

-- Stages an event in the caller's transaction, and returns its event_id. `payload` is JSON as text, json or jsonb.
create function sendoff.publish(
  event_type text, payload anycompatible, key text default null, source text default null, metadata text default null,
  schema_version integer default null, aggregate_type text default null, aggregate_id text default null,
  tenant_id text default null, event_id uuid default null, deliver_at timestamptz default null,
  max_payload_bytes integer default null
) returns uuid language plpgsql as $$
declare
  _payload text;
begin
  perform sendoff.check_text('event_type', coalesce(event_type, ''), 100), sendoff.check_text('source', source, 50),
          sendoff.check_text('key', key, 500), sendoff.check_text('aggregate_type', aggregate_type, 100),
          sendoff.check_text('aggregate_id', aggregate_id, 255), sendoff.check_text('tenant_id', tenant_id, 255);
  if event_type collate "C" ~ E'^[.]|[.][.]|[.]$|[* \\x01-\\x1f\\x7f-\\x9f]' then
    raise 'event_type must be a dotted name such as `order.created`, '
          'with no empty part, space, `*` or control character'
      using errcode = 'invalid_parameter_value';
  end if;
  if schema_version < 1 then
    raise 'schema_version must be from 1 to 2147483647' using errcode = 'invalid_parameter_value';
  end if;
  if deliver_at < '0001-01-01 00:00+00' or deliver_at >= '10000-01-01 00:00+00' then
    raise 'deliver_at must be in the years 1 to 9999' using errcode = 'invalid_parameter_value';
  end if;
  _payload := sendoff.checked_json('payload', payload::text, least(coalesce(max_payload_bytes, 1048576), 268435456));
  if metadata is not null then
    metadata := sendoff.checked_json('metadata', metadata, 65536);
    if ascii(metadata) <> ascii('{') then
      raise 'metadata must be a JSON object' using errcode = 'invalid_parameter_value';
    end if;
  end if;

  event_id := coalesce(event_id, gen_random_uuid());
  insert into sendoff.event (event_id, event_type, source, published_at, schema_version, key, aggregate_type,
                             aggregate_id, tenant_id, deliver_at, metadata, payload)
  values (event_id, event_type, coalesce(source, 'app'), clock_timestamp(), coalesce(schema_version, 1),
          coalesce(key, aggregate_type || ':' || aggregate_id, aggregate_id), aggregate_type, aggregate_id, tenant_id,
          deliver_at, nullif(metadata collate "C", '{}'), _payload);
  return event_id;
end $$;

-- The same for `metadata => json` and `metadata => jsonb`. It comes third here, because with a default a call that
-- leaves it out would be ambiguous.
do $$
declare
  _type text;
begin
  foreach _type in array array['json', 'jsonb'] loop
    execute format($create$
      create function sendoff.publish(
        event_type text, payload anycompatible, metadata %s, key text default null, source text default null,
        schema_version integer default null, aggregate_type text default null, aggregate_id text default null,
        tenant_id text default null, event_id uuid default null, deliver_at timestamptz default null,
        max_payload_bytes integer default null
      ) returns uuid language sql as $body$
        select sendoff.publish(event_type, payload, key, source, metadata::text, schema_version, aggregate_type,
                               aggregate_id, tenant_id, event_id, deliver_at, max_payload_bytes)
      $body$
    $create$, _type);
  end loop;
end $$;

------------------------------------------------------------------------------------------------------------------------
-- Deliveries in trouble
--
-- Whoever changes a line holds the lock on its lane. Otherwise one transaction could remove the front of a line while
-- another adds a row behind it, and that row would never become due.
------------------------------------------------------------------------------------------------------------------------

create table sendoff.failure (
  id              bigint generated always as identity primary key,
  outbox_id       bigint not null,
  log_position    bigint not null,
  line            bigint,
  place           bigint,  -- orders a line
  due_at          timestamptz,
  first_failed_at timestamptz,
  last_failed_at  timestamptz,
  resolved_at     timestamptz,
  stored_at       timestamptz not null,
  published_at    timestamptz not null,
  deliver_at      timestamptz,
  event_id        uuid not null,
  lane            integer not null,
  attempts        bigint not null,
  crashes         bigint not null,
  replays         bigint not null default 0,
  schema_version  integer not null,
  subscriber      text collate "C" not null,
  state           text collate "C" not null,
  event_type      text not null,
  error           text,
  resolved_by     text,
  source          text not null,
  key             text,
  aggregate_type  text,
  aggregate_id    text,
  tenant_id       text,
  metadata        text,
  payload         text not null,
  unique (outbox_id, subscriber)
);
-- The table swings between empty and huge, so statistics mislead. Partial indexes leave each query only one choice.
create index failure_line on sendoff.failure (subscriber, line, place) where line is not null;
create index failure_due on sendoff.failure (subscriber, lane, (state = 'delayed'), due_at, log_position)
  where due_at is not null;
create index failure_open on sendoff.failure (state, id) include (subscriber, line, attempts, stored_at)
  where state <> 'resolved';
create index failure_resolved on sendoff.failure (resolved_at) where resolved_at is not null;
create index failure_event on sendoff.failure (event_id);
create sequence sendoff.place;

-- What a row becomes. `due_after` counts from now.
create type sendoff.change as (
  lane integer, line bigint, state text, due_after interval, due_at timestamptz, attempts bigint, crashes bigint,
  error text, resolved_by text, log_position bigint, outbox_id bigint, stored_at timestamptz, event_id uuid,
  event_type text, source text, published_at timestamptz, schema_version integer, key text, aggregate_type text,
  aggregate_id text, tenant_id text, deliver_at timestamptz, metadata text, payload text
);

-- Makes the held rows at the front of these lines due. Returns the lines that have no rows.
create function sendoff.promote(_subscriber text, _lines bigint[]) returns bigint[] language plpgsql as $$
declare
  _waiting bigint[];
  _empty bigint[];
  _now timestamptz := clock_timestamp();
begin
  select array_agg(front.id) filter (where front.state = 'held' and front.due_at is null),
         array_agg(named.line) filter (where front.id is null)
  into _waiting, _empty
  from (select distinct unnest(_lines) as line) named
  left join lateral (select id, state, due_at from sendoff.failure
                     where subscriber = _subscriber and line = named.line order by place limit 1) front on true
  where named.line is not null;
  update sendoff.failure set due_at = _now where id = any (_waiting);
  return coalesce(_empty, '{}');
end $$;

create function sendoff.write_rows(_subscriber text, _changes sendoff.change[]) returns void language plpgsql as $$
declare
  _now timestamptz := clock_timestamp();
begin
  insert into sendoff.failure as f (
    subscriber, lane, line, place, state, due_at, attempts, crashes, error, first_failed_at, last_failed_at,
    resolved_at, resolved_by, log_position, outbox_id, stored_at, event_id, event_type, source, published_at,
    schema_version, key, aggregate_type, aggregate_id, tenant_id, deliver_at, metadata, payload)
  select _subscriber, lane, line, case when line is not null then nextval('sendoff.place') end, state,
         coalesce(due_at, _now + due_after), attempts, crashes, error,
         case when error is not null then _now end, case when error is not null then _now end,
         case when state = 'resolved' then _now end, resolved_by, log_position, outbox_id, stored_at, event_id,
         event_type, source, published_at, schema_version, key, aggregate_type, aggregate_id, tenant_id, deliver_at,
         metadata, payload
  from unnest(_changes)
  on conflict (outbox_id, subscriber) do update set
    lane = excluded.lane, line = excluded.line,
    place = case when f.line = excluded.line then f.place else excluded.place end,
    state = excluded.state, due_at = excluded.due_at, attempts = excluded.attempts, crashes = excluded.crashes,
    error = coalesce(excluded.error, f.error), first_failed_at = coalesce(f.first_failed_at, excluded.first_failed_at),
    last_failed_at = coalesce(excluded.last_failed_at, f.last_failed_at),
    resolved_at = excluded.resolved_at, resolved_by = excluded.resolved_by;
end $$;

-- One subscriber's rows for these outbox ids, each by a probe of the unique index.
create function sendoff.rows_for(_subscriber text, _outbox_ids bigint[])
returns table (id bigint, lane integer, line bigint, place bigint, attempts bigint, crashes bigint)
language sql stable as $$
  select f.* from unnest(_outbox_ids) wanted, lateral (
    select id, lane, line, place, attempts, crashes from sendoff.failure
    where outbox_id = wanted and subscriber = _subscriber offset 0) f
$$;

-- The second half of `advance`, which has locked the lanes. Returns those of the `_named` lines that are now empty.
create function sendoff.apply_changes(_subscriber text, _gone bigint[], _named bigint[], _changes sendoff.change[])
returns bigint[] language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off
set plan_cache_mode = force_generic_plan as $$
declare
  _touched bigint[] := _gone || array(select outbox_id from unnest(_changes));
  _left bigint[] := array(select line from sendoff.rows_for(_subscriber, _touched) except select unnest(_named));
begin
  delete from sendoff.failure where id = any (array(select id from sendoff.rows_for(_subscriber, _gone)));
  perform sendoff.write_rows(_subscriber, _changes);
  perform sendoff.promote(_subscriber, _left);
  return sendoff.promote(_subscriber, _named);
end $$;

create function sendoff.add_dead(_subscriber text, _change sendoff.change) returns bigint language plpgsql as $$
declare
  _old record;
begin
  -- A subscriber that is not registered has no lanes to take turns on.
  perform pg_advisory_xact_lock('sendoff.failure'::regclass::oid::integer, hashtext(_subscriber));
  perform sendoff.lock_lanes(_subscriber);
  select * into _old from sendoff.rows_for(_subscriber, array[_change.outbox_id]);
  if found then
    _change.lane := _old.lane;
    _change.line := _old.line;
    _change.attempts := _old.attempts + 1;
    _change.crashes := _old.crashes;
  end if;
  perform sendoff.write_rows(_subscriber, array[_change]);
  return (select id from sendoff.rows_for(_subscriber, array[_change.outbox_id]));
end $$;

-- Resolves those of `_ids` that are dead, or replays them if `_by` is null. Returns the ones that it changed.
create function sendoff.settle(_ids bigint[], _by text) returns bigint[] language plpgsql as $$
declare
  _group record;
  _done bigint[] := '{}';
  _lines bigint[];
  _now timestamptz := clock_timestamp();
begin
  for _group in
    select subscriber, array_agg(id) as ids from sendoff.failure where id = any (_ids) group by 1 order by 1
  loop
    perform sendoff.lock_lanes(_group.subscriber);
    select array_agg(id), array_agg(line) into _ids, _lines
    from (select id, line from sendoff.failure where id = any (_group.ids) and state || '' = 'dead'
          order by id for update) still_dead;
    if _by is null then
      update sendoff.failure set state = 'retrying', due_at = _now, attempts = 0, crashes = 0, replays = replays + 1
      where id = any (_ids);
    else
      update sendoff.failure set state = 'resolved', line = null, place = null, resolved_at = _now, resolved_by = _by
      where id = any (_ids);
      perform sendoff.promote(_group.subscriber, _lines);
    end if;
    _done := _done || _ids;
  end loop;
  return array(select unnest(_done) order by 1);
end $$;

-- The first due time after `_after`, among the delayed rows of these lanes or among the others.
create function sendoff.next_due(_subscriber text, _lanes integer[], _delayed boolean, _after timestamptz)
returns timestamptz language plpgsql stable as $$
begin
  return (select min(f.due_at) from unnest(_lanes) wanted, lateral (
    select due_at from sendoff.failure
    where subscriber = _subscriber and lane = wanted and (state = 'delayed') = _delayed and due_at > _after
    order by due_at limit 1) f);
end $$;

-- From each lane, the first `_each` delayed rows and the first `_each` others, up to a due time and position.
create function sendoff.due_in_lanes(
  _subscriber text, _lanes integer[], _skip bigint[], _delayed boolean, _each bigint, _until timestamptz,
  _until_position bigint
) returns table (id bigint, due_at timestamptz, log_position bigint, state text, line bigint, place bigint)
language sql stable as $$
  with skipped as materialized (select line, place from sendoff.rows_for(_subscriber, _skip) where line is not null)
  select f.* from (select distinct unnest(_lanes)) wanted (lane), (select false union select _delayed) kind (delayed),
  lateral (
    select id, due_at, log_position, state, line, place from sendoff.failure f
    where subscriber = _subscriber and lane = wanted.lane and (state = 'delayed') = kind.delayed
      and due_at <= _until and (due_at, log_position) <= (_until, _until_position)
      and outbox_id not in (select unnest(_skip))
      and (line is null or line not in (select line from skipped)
           or not exists (select from skipped s where s.line = f.line and s.place < f.place))
    order by due_at, log_position limit _each) f
$$;

-- The ids of the rows to run, in order.
create function sendoff.due(_subscriber text, _lanes integer[], _skip bigint[], _delayed boolean, _count bigint)
returns bigint[] language plpgsql stable as $$
declare
  _now timestamptz := statement_timestamp();
  _last record;
  _front record;
  _behind record;
  _ids bigint[];
  _lines bigint[];
  _places bigint[];
begin
  -- A few rows of each lane show how far the answer can reach, which saves reading `_count` rows from every one.
  select due_at, log_position into _last
  from sendoff.due_in_lanes(_subscriber, _lanes, _skip, _delayed, 2 * _count / greatest(cardinality(_lanes), 1) + 1,
                            _now, 9223372036854775807)
  order by due_at, log_position offset _count - 1 limit 1;

  select coalesce(array_agg(id), '{}'), array_agg(line) filter (where state = 'held'),
         array_agg(place) filter (where state = 'held')
  into _ids, _lines, _places
  from (select * from sendoff.due_in_lanes(_subscriber, _lanes, _skip, _delayed, _count, coalesce(_last.due_at, _now),
                                           coalesce(_last.log_position, 9223372036854775807))
        order by due_at, log_position limit _count) ready;

  for _front in select * from unnest(_lines, _places) front (line, place) where line is not null loop
    exit when cardinality(_ids) >= _count;
    for _behind in
      select id, state = 'held' and outbox_id <> all (_skip) as follows from sendoff.failure
      where subscriber = _subscriber and line = _front.line and place > _front.place
      order by place limit _count - cardinality(_ids)
    loop
      exit when not _behind.follows;
      _ids := _ids || _behind.id;
    end loop;
  end loop;
  return _ids;
end $$;

------------------------------------------------------------------------------------------------------------------------
-- Consumers
--
-- Locks are taken in this order: retention, consumer, lanes by consumer and number, failures.
------------------------------------------------------------------------------------------------------------------------

create table sendoff.consumer (
  id     text collate "C" primary key,
  kind   text not null,
  types  text[] not null,
  paused boolean not null default false
);

create sequence sendoff.token;

-- Lanes and workers are rewritten all the time. Spare room and no index on what changes keep that within a page.
create table sendoff.lane (
  consumer        text collate "C" not null,
  lane            integer not null,
  owner           uuid,
  token           bigint not null default nextval('sendoff.token'),
  server_start    timestamptz,  -- another server may have lost positions that the owner remembers
  crashes         bigint not null default 0,
  finished        int8multirange not null,
  processed       bigint not null default 0,
  last_position   bigint,
  last_event_id   uuid,
  last_event_type text,
  memo            text,
  updated_at      timestamptz not null default clock_timestamp(),
  primary key (consumer, lane)
) with (fillfactor = 40);

create table sendoff.worker (
  id           uuid primary key,
  expires_at   timestamptz not null,
  server_start timestamptz not null,
  name         text not null,
  subscribers  text[] not null,
  outdated     text[] not null
) with (fillfactor = 40);

create type sendoff.lane_advance as (
  lane integer, token bigint, finished int8multirange, processed bigint, last_position bigint, last_event_id uuid,
  last_event_type text, memo text, recovered boolean, release boolean
);

create function sendoff.through(_position bigint) returns int8multirange language sql immutable as $$
  select int8multirange(int8range(1, least(_position, 9223372036854775806) + 1))
$$;

-- The end of the run that starts at position 1.
create function sendoff.finished_through(_finished int8multirange) returns bigint language sql immutable as $$
  select lower('{[1,)}'::int8multirange - _finished) - 1
$$;

-- What the patterns that end in `*` stand for.
create function sendoff.prefixes(_patterns text[]) returns text[] language sql immutable as $$
  select array(select left(pattern, -1) from unnest(_patterns) pattern where right(pattern, 1) = '*')
$$;

create function sendoff.not_covered(_patterns text[], _by text[]) returns text[] language sql immutable as $$
  select array(select p from unnest(_patterns) p where not (p = any (_by) or p ^@ any (sendoff.prefixes(_by))))
$$;

create function sendoff.lock_lanes(_consumer text) returns void language plpgsql as $$
begin
  perform from sendoff.lane where consumer = _consumer order by lane for update;
end $$;

create function sendoff.set_types(_id text, _types text[]) returns void language plpgsql as $$
begin
  update sendoff.consumer set types = _types where id = _id;
  perform sendoff.lock_lanes(_id);
  update sendoff.lane set token = default where consumer = _id;
end $$;

-- True if it widened the types of a consumer that was there.
create function sendoff.register(_id text, _kind text, _types text[], _lanes integer, _start bigint)
returns boolean language plpgsql as $$
declare
  _old sendoff.consumer;
begin
  perform from sendoff.retention where only_row for share;
  loop
    select * into _old from sendoff.consumer where id = _id for update;
    exit when found;
    insert into sendoff.consumer values (_id, _kind, _types) on conflict do nothing;
    if found then
      insert into sendoff.lane (consumer, lane, finished)
      select _id, lane, sendoff.through(_start) from generate_series(0, _lanes - 1) lane;
      return false;
    end if;
  end loop;
  _types := sendoff.not_covered(_types, _old.types);
  if _old.kind <> _kind or _types = '{}' then return false; end if;
  perform sendoff.set_types(_id, sendoff.not_covered(_old.types, _types) || _types);
  return true;
end $$;

-- False if there is no such consumer.
create function sendoff.amend(_id text, _action text, _types text[], _position bigint)
returns boolean language plpgsql as $$
declare
  _pruned bigint;
  _lines bigint[];
begin
  if _action = 'reset' then
    select pruned into _pruned from sendoff.retention where only_row for share;
  end if;
  perform from sendoff.consumer where id = _id for update;
  if not found then return false; end if;

  case _action
  when 'pause', 'resume' then
    update sendoff.consumer set paused = (_action = 'pause') where id = _id;
  when 'set types' then
    perform sendoff.set_types(_id, _types);
  when 'reset' then
    perform sendoff.lock_lanes(_id);
    update sendoff.lane
    set finished = sendoff.through(_position), token = default, crashes = 0, processed = 0, last_position = null,
        last_event_id = null, last_event_type = null, memo = null, updated_at = default
    where consumer = _id;
    with gone as (
      delete from sendoff.failure where subscriber = _id and log_position > greatest(_position, _pruned) returning line
    ) select array_agg(distinct line) into _lines from gone;
    perform sendoff.promote(_id, _lines);
  when 'remove' then
    perform sendoff.lock_lanes(_id);
    delete from sendoff.lane where consumer = _id;
    delete from sendoff.failure where subscriber = _id;
    delete from sendoff.consumer where id = _id;
  end case;
  return true;
end $$;

-- True if other workers should look at their lanes.
create function sendoff.heartbeat(_id uuid, _name text, _subscribers text[], _outdated text[], _ttl interval)
returns boolean language plpgsql as $$
declare
  _old sendoff.worker;
  _lane record;
  _start timestamptz := pg_postmaster_start_time();
begin
  if _ttl = '0' then
    delete from sendoff.worker where id = _id;
    return true;
  end if;
  select * into _old from sendoff.worker where id = _id and expires_at > clock_timestamp();
  insert into sendoff.worker values (_id, clock_timestamp() + _ttl, _start, _name, _subscribers, _outdated)
  on conflict (id) do update
  set expires_at = excluded.expires_at, server_start = _start, name = _name, subscribers = _subscribers,
      outdated = _outdated;
  if _old.server_start = _start then
    return _old.subscribers <> _subscribers or _old.outdated <> _outdated;
  end if;

  for _lane in
    select consumer, lane from sendoff.lane where owner = _id and server_start <> _start
    order by consumer, lane for update
  loop
    update sendoff.lane set token = default, server_start = _start
    where consumer = _lane.consumer and lane = _lane.lane;
  end loop;
  -- Each worker that starts clears up after those that crashed.
  delete from sendoff.worker where id = any (array(
    select id from sendoff.worker where expires_at < clock_timestamp() - interval '1 hour' for update skip locked));
  return true;
end $$;

create function sendoff.is_live(_worker uuid) returns boolean language plpgsql stable as $$
begin
  return exists (select from sendoff.worker where id = _worker and expires_at > clock_timestamp());
end $$;

-- A frozen worker's handlers may hold row locks that its successor needs. Their transactions carry an advisory lock.
create function sendoff.end_deliveries(_workers uuid[]) returns void language plpgsql as $$
begin
  perform pg_terminate_backend(pid) from pg_locks
  where locktype = 'advisory' and objsubid = 1 and mode = 'ShareLock' and granted and pid <> pg_backend_pid()
    and database = (select oid from pg_database where datname = current_database())
    and (classid::bigint << 32 | objid::bigint) in (select uuid_hash_extended(w, 0) from unnest(_workers) w);
exception when insufficient_privilege then
  null;  -- The fence still refuses their commits.
end $$;

-- A row for each lane gained, or one with no lane. No rows if there is no such consumer.
create function sendoff.acquire(_id text, _worker uuid, _lanes integer[])
returns table (kind text, types text[], paused boolean, gained sendoff.lane) language plpgsql as $$
declare
  _dead uuid[] := array(
    select distinct owner from sendoff.lane
    where consumer = _id and lane = any (_lanes) and owner <> _worker and not sendoff.is_live(owner));
begin
  if _dead <> '{}' then perform sendoff.end_deliveries(_dead); end if;
  _lanes := array(
    select lane from sendoff.lane
    where consumer = _id and lane = any (_lanes) and (owner = _worker or not sendoff.is_live(owner))
    order by lane for update);
  -- Asks again, because the wait for a lock may have hidden a heartbeat.
  return query
    with taken as (
      update sendoff.lane l
      set owner = _worker, token = default, server_start = pg_postmaster_start_time(),
          crashes = crashes + coalesce(owner <> _worker, false)::integer
      where consumer = _id and lane = any (_lanes) and (owner = _worker or not sendoff.is_live(owner))
      returning l as state
    )
    select c.kind, c.types, c.paused, taken.state from sendoff.consumer c left join taken on true where c.id = _id;
end $$;

-- False, with nothing written, unless the worker still holds every lane.
create function sendoff.advance(_consumer text, _worker uuid, _lanes sendoff.lane_advance[])
returns boolean language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
set lock_timeout = '5s' as $$
begin
  -- A caller that freezes before its commit must not keep the lanes from a successor.
  perform set_config('idle_in_transaction_session_timeout', '3s', true);
  if cardinality(_lanes) <> (
    select count(*) from (select lane, token from unnest(_lanes) order by lane) a, lateral (
      select from sendoff.lane
      where consumer = _consumer and lane = a.lane and owner = _worker and token = a.token
        and server_start = pg_postmaster_start_time()
      for update) held
  ) then
    return false;
  end if;
  update sendoff.lane l
  set finished = l.finished + a.finished, processed = greatest(l.processed, a.processed),
      last_position = coalesce(a.last_position, l.last_position),
      last_event_id = coalesce(a.last_event_id, l.last_event_id),
      last_event_type = coalesce(a.last_event_type, l.last_event_type), memo = coalesce(a.memo, l.memo),
      crashes = case when a.recovered then 0 else l.crashes end, owner = case when not a.release then l.owner end,
      token = case when a.release then nextval('sendoff.token') else l.token end, updated_at = default
  from unnest(_lanes) a where l.consumer = _consumer and l.lane = a.lane;
  return true;
end $$;

------------------------------------------------------------------------------------------------------------------------
-- Retention, chores, the inbox and the trail
------------------------------------------------------------------------------------------------------------------------

create function sendoff.prune(_through bigint, _age interval, _limit bigint) returns bigint language plpgsql as $$
declare
  _pruned bigint;
  _head bigint;
  _slowest bigint;
  _span record;
begin
  select pruned into _pruned from sendoff.retention where only_row for update;
  select min(sendoff.finished_through(finished)) into _slowest from sendoff.lane;
  _head := sendoff.head();
  _through := least(_through, coalesce(_slowest, 0), _pruned + least(_limit, _head - _pruned));
  _through := least(_through, (
    select last_position - size from sendoff.seal
    where last_position > _pruned and (sealed_at > clock_timestamp() - _age or last_position - size >= _through)
    order by last_position limit 1));
  if _through <= _pruned then return 0; end if;

  for _span in select * from sendoff.spans(_pruned, _through - _pruned) loop
    delete from sendoff.event where id >= _span.low and id < _span.high;
  end loop;
  -- The newest seal stays: the next one starts from it.
  delete from sendoff.seal where last_position between _pruned and least(_through, _head - 1);
  delete from sendoff.fingerprint where block < _through / 8192;
  update sendoff.retention set pruned = _through where only_row;
  return _through - _pruned;
end $$;

create table sendoff.chore (
  name       text collate "C" primary key,
  worker     uuid not null,
  held_until timestamptz not null
) with (fillfactor = 40);

create table sendoff.inbox (
  event_id    uuid not null,
  recorded_at timestamptz not null default clock_timestamp(),
  consumer    text collate "C" not null,
  primary key (consumer, event_id)
);
create index inbox_recorded_at on sendoff.inbox (recorded_at);

create table sendoff.trail (
  id              bigint generated always as identity primary key,
  recorded_at     timestamptz not null default statement_timestamp(),
  duration_micros bigint not null,
  event_id        uuid not null,
  event_type      text not null,
  subscriber      text collate "C",
  route           text collate "C" not null,
  outcome         text collate "C" not null,
  worker          text not null,
  error           text
);
create index trail_event on sendoff.trail (event_id, id);
create index trail_recorded_at on sendoff.trail (recorded_at);

do $$ begin
  -- The default method takes longer to compress a large payload than the rest of the publish takes.
  alter table sendoff.event alter payload set compression lz4;
  alter table sendoff.failure alter payload set compression lz4;
exception when feature_not_supported then
  null;
end $$;

------------------------------------------------------------------------------------------------------------------------
-- Views for dashboards. They only read, so they also work on a standby.
------------------------------------------------------------------------------------------------------------------------

-- A function in a view runs with its reader's rights. These two use their owner's, so that a role that may read the
-- views needs no right to the payloads.
create function sendoff.next_stored_at(_after bigint) returns timestamptz language sql stable
security definer set search_path = pg_catalog, pg_temp as $$
  select stored_at from sendoff.entries(_after, 1)
$$;

create function sendoff.unsealed(out events bigint, out oldest timestamptz) language sql stable
security definer set search_path = pg_catalog, pg_temp as $$
  select count(*), min(stored_at)
  from (select * from sendoff.seal order by last_position desc limit 1) s, sendoff.written_by(s.unseen, s.id_floor)
$$;

-- One row. Unsealed events are committed, and get their positions when a reader next looks.
create view sendoff.outbox as
select s.last_position as head, r.pruned, s.last_position - r.pruned + u.events as events, u.events as unsealed,
       u.oldest as oldest_unsealed_at, coalesce(sendoff.next_stored_at(0), u.oldest) as oldest_at
from sendoff.retention r,
     (select * from sendoff.seal order by last_position desc limit 1) s,
     sendoff.unsealed() u;

-- `events_behind` counts events of every type above the subscriber's slowest lane.
create view sendoff.subscriber_lag as
with o as materialized (select * from sendoff.outbox)
select c.id as subscriber, c.kind, c.paused, l.position,
       greatest(o.head - greatest(l.position, o.pruned), 0) + o.unsealed as events_behind,
       coalesce(extract(epoch from clock_timestamp() - coalesce(
         sendoff.next_stored_at(l.position), o.oldest_unsealed_at)), 0)::float8 as seconds_behind,
       coalesce(f.retrying, 0) as retrying, coalesce(f.held, 0) as held, coalesce(f.delayed, 0) as delayed,
       coalesce(f.dead, 0) as dead,
       (select count(*) from sendoff.worker
        where c.id = any (subscribers) and expires_at > clock_timestamp()) as workers
from o cross join sendoff.consumer c
cross join lateral (
  select min(sendoff.finished_through(finished)) as position from sendoff.lane where consumer = c.id) l
left join (
  select subscriber, count(*) filter (where state = 'retrying') as retrying,
         count(*) filter (where state = 'held') as held, count(*) filter (where state = 'delayed') as delayed,
         count(*) filter (where state = 'dead') as dead
  from sendoff.failure where state <> 'resolved' group by subscriber) f on f.subscriber = c.id;

-- Without payloads and metadata, so that a role that may read it sees neither.
create view sendoff.dead_letters as
select id, subscriber, event_id, event_type, key, tenant_id, attempts, replays, error, first_failed_at, last_failed_at
from sendoff.failure where state = 'dead';

-- Format 2. Apply it in one transaction. It rewrites no table.
--
-- The order of the sections matters. The scan of a SQL_ASCII database comes before any lock that blocks publishers, and
-- a view is replaced before the tables that it reads are locked, or the script could deadlock with a query of the view.

------------------------------------------------------------------------------------------------------------------------
-- Text in a SQL_ASCII database
--
-- Such a database stores any bytes and counts each as a character, but cannot send invalid UTF-8 to a UTF8 client.
------------------------------------------------------------------------------------------------------------------------

create function sendoff.is_utf8(_value text) returns boolean language plpgsql stable as $$
begin
  return _value is null or convert_to(_value, 'UTF8') is not null;
exception when character_not_in_repertoire then
  return false;
end $$;

-- `decode(text, 'escape')` returns the original bytes.
create function sendoff.escape_invalid_text(_value text) returns text language sql stable as $$
  select case when sendoff.is_utf8(_value) then _value else encode(convert_to(_value, 'SQL_ASCII'), 'escape') end
$$;

-- Format 1 accepted invalid UTF-8, and such an event made every read of its page fail. It becomes a placeholder that
-- keeps its position and its bytes, and has schema_version 0, which no publisher can write.
create function sendoff.replace_invalid_events(_min_xid xid8) returns void language sql as $$
  update sendoff.event
  set schema_version = 0,
      payload = json_build_object(
        'invalid_utf8', array(
          select name from (values ('event_type', event_type), ('source', source), ('key', key),
                                   ('aggregate_type', aggregate_type), ('aggregate_id', aggregate_id),
                                   ('tenant_id', tenant_id), ('metadata', metadata), ('payload', payload)
          ) field (name, value) where not sendoff.is_utf8(value)),
        'schema_version', schema_version,
        'metadata', sendoff.escape_invalid_text(metadata),
        'payload', sendoff.escape_invalid_text(payload)),
      metadata = case when sendoff.is_utf8(metadata) then metadata end,
      event_type = sendoff.escape_invalid_text(event_type), source = sendoff.escape_invalid_text(source),
      key = sendoff.escape_invalid_text(key), aggregate_type = sendoff.escape_invalid_text(aggregate_type),
      aggregate_id = sendoff.escape_invalid_text(aggregate_id), tenant_id = sendoff.escape_invalid_text(tenant_id)
  where xid >= _min_xid and not sendoff.is_utf8(
    concat_ws(' ', event_type, source, key, aggregate_type, aggregate_id, tenant_id, metadata, payload))
$$;

do $$
declare
  _oldest_running_xid xid8 := pg_snapshot_xmin(pg_current_snapshot());
begin
  if getdatabaseencoding() <> 'SQL_ASCII' then return; end if;
  -- The full scan comes first, because `create trigger` blocks publishers until the commit.
  perform sendoff.replace_invalid_events('0');
  -- Refuses the calls of format 1's `publish` that wait for that lock. `convert_to` raises the error. A check
  -- constraint would also lock out readers, and could deadlock with them.
  create function sendoff.require_utf8_event() returns trigger language plpgsql as $body$
  begin
    return case when convert_to(concat_ws(' ', new.event_type, new.source, new.key, new.aggregate_type,
      new.aggregate_id, new.tenant_id, new.metadata, new.payload), 'UTF8') is not null then new end;
  end $body$;
  create trigger require_utf8 before insert on sendoff.event for each row execute function sendoff.require_utf8_event();
  perform sendoff.replace_invalid_events(_oldest_running_xid);
end $$;

drop function sendoff.replace_invalid_events, sendoff.escape_invalid_text;

------------------------------------------------------------------------------------------------------------------------
-- Publishing
--
-- PL/pgSQL sets an expression up at its first use in each transaction, which costs more than evaluating it. So each
-- check that may not apply is behind its own `if`. An assignment is used in place of `perform`, which runs a query.
------------------------------------------------------------------------------------------------------------------------

-- Makes the commit of this transaction notify the listeners, if that can neither fail it nor delay other commits.
--
-- NOTIFY holds a lock on the whole cluster through the commit, so of the transactions that began in one tenth of a
-- second, only one at a time may notify. One that stays open thus silences no later ones. Returns whether this one may.
create function sendoff.notify_on_commit(_payload text) returns boolean language plpgsql strict as $$
begin
  if not pg_try_advisory_xact_lock('sendoff.event'::regclass::oid::integer,
                                   ((date_part('epoch', now()) * 10)::bigint % 1000000000)::integer) then
    return false;
  end if;
  -- While a standby is down, a commit that waits for it keeps that lock. One that does not wait must not need it.
  if current_setting('synchronous_standby_names') <> '' then
    if current_setting('synchronous_commit') in ('off', 'local') then return false; end if;
  end if;
  return case
    -- PREPARE TRANSACTION fails after a NOTIFY.
    when current_setting('max_prepared_transactions') <> '0' then false
    -- A listener that has stopped reading fills the queue, and a full queue fails the commit.
    when pg_notification_queue_usage() > 0.1 then false
    else pg_notify('sendoff.event', _payload) is not null
  end;
end $$;

-- How the library inserts one event, which it has validated. A function keeps its plan, even for a driver or a pooler that
-- keeps no prepared statement. Returns a JSON array: whether the commit will notify, the outbox ids, and null.
create function sendoff.insert_event(
  _event_id uuid, _event_type text, _source text, _published_at timestamptz, _schema_version integer, _key text,
  _aggregate_type text, _aggregate_id text, _tenant_id text, _deliver_at timestamptz, _metadata text, _payload text,
  _key_hash bigint, _notification text, out value text
) language plpgsql as $$
begin
  insert into sendoff.event (event_id, event_type, source, published_at, schema_version, key, aggregate_type,
                             aggregate_id, tenant_id, deliver_at, metadata, payload, key_hash)
  values (_event_id, _event_type, _source, _published_at, _schema_version, _key, _aggregate_type, _aggregate_id,
          _tenant_id, _deliver_at, _metadata, _payload, _key_hash)
  returning format('[%s,[%s],null]', (sendoff.notify_on_commit(_notification) is true)::text, id) into value;
end $$;

drop function sendoff.check_text, sendoff.refuse_text, sendoff.checked_json;

create function sendoff.raise_invalid_argument(_message text) returns void language plpgsql as $$
begin
  raise '%', _message using errcode = 'invalid_parameter_value';
end $$;

create function sendoff.require_utf8(_field text, _values text[]) returns void language sql as $$
  select sendoff.raise_invalid_argument(_field || ' is not valid UTF-8')
  from unnest(_values) value where not sendoff.is_utf8(value)
$$;

-- Each value must be null, or have from 1 to `_limit` characters.
create function sendoff.require_length(_field text, _values text[], _limit integer) returns boolean
language plpgsql strict as $$
declare
  _value text;
  _length integer;
begin
  foreach _value in array _values loop
    continue when _value is null or octet_length(_value) between 1 and _limit;
    -- In SQL_ASCII, `length` alone would count bytes.
    _length := length(convert_to(_value, 'UTF8'), 'UTF8');
    if _length = 0 then
      perform sendoff.raise_invalid_argument(_field || ' must not be empty');
    elsif _length > _limit then
      perform sendoff.raise_invalid_argument(format('%s has %s characters; the limit is %s', _field, _length, _limit));
    end if;
  end loop;
  return true;
end $$;

create function sendoff.trim_json(_value text) returns text language sql immutable as $$
  select btrim(_value, E' \t\r\n')
$$;

-- Each value must be JSON of at most `_limit` bytes, once it is trimmed. One subtransaction serves them all.
create function sendoff.require_json(_field text, _values text[], _limit integer) returns boolean
language plpgsql as $$
declare
  _value text;
  _parsed json;
begin
  foreach _value in array _values loop
    if octet_length(_value) > _limit then
      perform sendoff.raise_invalid_argument(format('%s has %s bytes; the limit is %s', _field, size, _limit))
      from octet_length(sendoff.trim_json(_value)) size where size > _limit;
    end if;
    _parsed := coalesce(_value, '')::json;
  end loop;
  return true;
exception when invalid_text_representation then
  -- The original error would quote the text in the server's log.
  perform sendoff.raise_invalid_argument(_field || ' is not valid JSON');
end $$;

-- Raises an error unless the values of each field are within the library's limits. An optional field's array may be null.
create function sendoff.validate_events(
  _event_types text[], _payloads text[], _keys text[], _sources text[], _metadata text[], _schema_versions integer[],
  _aggregate_types text[], _aggregate_ids text[], _tenant_ids text[], _delivery_times timestamptz[],
  _max_payload_bytes integer
) returns boolean language plpgsql as $$
declare
  _is_sql_ascii boolean := getdatabaseencoding() = 'SQL_ASCII';
  _is_valid boolean;
  _value text;
begin
  if _is_sql_ascii then
    perform sendoff.require_utf8('event_type', _event_types), sendoff.require_utf8('source', _sources),
            sendoff.require_utf8('key', _keys), sendoff.require_utf8('aggregate_type', _aggregate_types),
            sendoff.require_utf8('aggregate_id', _aggregate_ids), sendoff.require_utf8('tenant_id', _tenant_ids),
            sendoff.require_utf8('metadata', _metadata), sendoff.require_utf8('payload', _payloads);
  end if;
  foreach _value in array coalesce(_event_types, '{""}') loop
    _is_valid := sendoff.require_length('event_type', array[coalesce(_value, '')], 100);
    -- In SQL_ASCII a pattern matches bytes, and \x80 to \x9f also occur within letters.
    if _value collate "C" ~ (case when _is_sql_ascii
      then E'^[.]|[.][.]|[.]$|[* \\x01-\\x1f\\x7f]|\\xc2[\\x80-\\x9f]'
      else E'^[.]|[.][.]|[.]$|[* \\x01-\\x1f\\x7f-\\x9f]' end)
    then
      perform sendoff.raise_invalid_argument(
        'event_type must be a dotted name such as `order.created`, with no empty part, space, `*` or control character');
    end if;
  end loop;
  if _keys is not null then _is_valid := sendoff.require_length('key', _keys, 500); end if;
  if coalesce(_sources, _aggregate_types, _aggregate_ids, _tenant_ids) is not null then
    _is_valid := array[sendoff.require_length('source', _sources, 50),
                       sendoff.require_length('aggregate_type', _aggregate_types, 100),
                       sendoff.require_length('aggregate_id', _aggregate_ids, 255),
                       sendoff.require_length('tenant_id', _tenant_ids, 255)] is not null;
  end if;
  if _schema_versions is not null or _delivery_times is not null then
    if 1 > any (_schema_versions) then
      perform sendoff.raise_invalid_argument('schema_version must be from 1 to 2147483647');
    elsif '0001-01-01 00:00+00' > any (_delivery_times) or '10000-01-01 00:00+00' <= any (_delivery_times) then
      perform sendoff.raise_invalid_argument('deliver_at must be in the years 1 to 9999');
    end if;
  end if;
  _is_valid := sendoff.require_json('payload', _payloads, least(coalesce(_max_payload_bytes, 1048576), 268435456));
  if _metadata is not null then
    _metadata := array(select value from unnest(_metadata) value where value is not null);
    _is_valid := sendoff.require_json('metadata', _metadata, 65536);
    perform sendoff.raise_invalid_argument('metadata must be a JSON object')
    from unnest(_metadata) value where ascii(sendoff.trim_json(value)) <> ascii('{');
  end if;
  return true;
end $$;

-- An array of one element, or null for null.
create function sendoff.to_array(_value anyelement) returns anyarray language sql immutable as $$
  select case when _value is not null then array[_value] end
$$;

create table sendoff.idempotency_key (
  event_id    uuid not null,
  recorded_at timestamptz not null default clock_timestamp(),
  key         text collate "C" primary key
);
create index idempotency_key_recorded_at on sendoff.idempotency_key (recorded_at);

-- Records each key with its event id. For each element it returns the id of an earlier event with that key, or null.
-- It goes in the order of the keys, so that concurrent calls cannot deadlock.
--
-- Above read committed, the earlier event may be too new for the transaction's snapshot. Its id is then given as
-- `_hidden_id`, or a serialization failure is raised if that is null.
create function sendoff.claim_idempotency_keys(_keys text[], _event_ids uuid[], _hidden_id uuid default null)
returns uuid[] language plpgsql set enable_seqscan = off as $$
declare
  _first_event_ids uuid[] := array_fill(null::uuid, array[cardinality(_keys)]);
  _may_hide boolean :=
    _hidden_id is not null and current_setting('transaction_isolation') in ('repeatable read', 'serializable');
  _claim record;
begin
  for _claim in
    select * from unnest(_keys, _event_ids) with ordinality claim (key, event_id, index)
    where key is not null order by key collate "C", index
  loop
    if _may_hide then
      begin
        insert into sendoff.idempotency_key (key, event_id) values (_claim.key, _claim.event_id);
      exception when unique_violation then
        _first_event_ids[_claim.index] :=
          coalesce((select event_id from sendoff.idempotency_key where key = _claim.key), _hidden_id);
      end;
      continue;
    end if;
    -- It repeats only if retention deletes the key between the two statements.
    while _first_event_ids[_claim.index] is null loop
      insert into sendoff.idempotency_key (key, event_id) values (_claim.key, _claim.event_id) on conflict do nothing;
      exit when found;
      _first_event_ids[_claim.index] := (select event_id from sendoff.idempotency_key where key = _claim.key);
    end loop;
  end loop;
  return _first_event_ids;
end $$;

create function sendoff.validate_idempotency_keys(_keys text[]) returns void language sql as $$
  select sendoff.require_utf8('idempotency_key', _keys) where getdatabaseencoding() = 'SQL_ASCII';
  select sendoff.require_length('idempotency_key', _keys, 500);
$$;

-- A function cannot gain a parameter, so those of format 1 are dropped below, once their privileges are copied.
create function sendoff.publish(
  event_type text, payload anycompatible, key text default null, source text default null, metadata text default null,
  schema_version integer default null, aggregate_type text default null, aggregate_id text default null,
  tenant_id text default null, event_id uuid default null, deliver_at timestamptz default null,
  max_payload_bytes integer default null, idempotency_key text default null
) returns uuid language plpgsql as $$
declare
  _first_event_id uuid;
  _payload text := sendoff.trim_json(payload::text);
  _result boolean;
begin
  -- The usual event is far within every limit, and showing that costs a third of validating it.
  begin
    _result := (source, metadata, schema_version, aggregate_type, aggregate_id, deliver_at, max_payload_bytes) is null
      and event_type collate "C" ~ '^[-_a-zA-Z0-9]+(?:[.][-_a-zA-Z0-9]+)*$'
      and ('' = any (array[key, tenant_id])) is not true and octet_length(concat(event_type, key, tenant_id)) <= 100
      and octet_length(_payload) <= 65536 and getdatabaseencoding() = 'UTF8' and _payload::json is not null;
  exception when invalid_text_representation then
    null;
  end;
  if _result is not true then
    _result := sendoff.validate_events(
      array[event_type], array[_payload], sendoff.to_array(key), sendoff.to_array(source), sendoff.to_array(metadata),
      sendoff.to_array(schema_version), sendoff.to_array(aggregate_type), sendoff.to_array(aggregate_id),
      sendoff.to_array(tenant_id), sendoff.to_array(deliver_at), max_payload_bytes);
    key := coalesce(key, aggregate_type || ':' || aggregate_id, aggregate_id);
    metadata := nullif(sendoff.trim_json(metadata) collate "C", '{}');
  end if;
  event_id := coalesce(event_id, gen_random_uuid());
  if idempotency_key is not null then
    perform sendoff.validate_idempotency_keys(array[idempotency_key]);
    _first_event_id := (sendoff.claim_idempotency_keys(array[idempotency_key], array[event_id]))[1];
    if _first_event_id is not null then return _first_event_id; end if;
  end if;
  insert into sendoff.event (event_id, event_type, source, published_at, schema_version, key, aggregate_type,
                             aggregate_id, tenant_id, deliver_at, metadata, payload)
  values (event_id, event_type, coalesce(source, 'app'), clock_timestamp(), coalesce(schema_version, 1), key,
          aggregate_type, aggregate_id, tenant_id, deliver_at, metadata, _payload);
  _result := sendoff.notify_on_commit('');
  return event_id;
end $$;

-- Repeats a single element `_count` times.
create function sendoff.expand_argument(_field text, _values anyarray, _count integer) returns anyarray
language plpgsql strict as $$
begin
  if cardinality(_values) = _count then return _values; end if;
  if cardinality(_values) <> 1 then
    perform sendoff.raise_invalid_argument(format(
      '%s has %s elements; give one, or one for each of the %s payloads', _field, cardinality(_values), _count));
  end if;
  return array_fill((select unnest(_values)), array[_count]);
end $$;

-- `publish` for a batch, in the order of `payload`. Returns the event ids in that order. Each other array has an element
-- for each payload, or one for all.
create function sendoff.publish_many(
  event_type text[], payload anycompatiblearray, key text[] default null, source text[] default null,
  metadata anyarray default null::text[], schema_version integer[] default null, aggregate_type text[] default null,
  aggregate_id text[] default null, tenant_id text[] default null, event_id uuid[] default null,
  deliver_at timestamptz[] default null, max_payload_bytes integer default null, idempotency_key text[] default null
) returns uuid[] language plpgsql set jit = off set plan_cache_mode = force_generic_plan as $$
declare
  _count integer := coalesce(cardinality(payload), 0);
  _payloads text[] := payload::text[];
  _first_event_ids uuid[];
begin
  if _count = 0 then return '{}'; end if;
  perform sendoff.validate_events(event_type, _payloads, key, source, metadata::text[], schema_version, aggregate_type,
                                  aggregate_id, tenant_id, deliver_at, max_payload_bytes);
  perform sendoff.raise_invalid_argument(format(
    '%s has %s elements; give one for each of the %s payloads', field, element_count, _count))
  from (values ('event_id', cardinality(event_id)), ('idempotency_key', cardinality(idempotency_key)))
    argument (field, element_count)
  where element_count <> _count;
  event_id := array(select coalesce(id, gen_random_uuid()) from (select unnest(event_id) as id, generate_series(1, _count)) e);
  if idempotency_key is not null then
    perform sendoff.validate_idempotency_keys(idempotency_key);
    _first_event_ids := sendoff.claim_idempotency_keys(idempotency_key, event_id);
  end if;
  insert into sendoff.event (event_id, event_type, source, published_at, schema_version, key, aggregate_type,
                             aggregate_id, tenant_id, deliver_at, metadata, payload)
  select e.event_id, e.event_type, coalesce(e.source, 'app'), clock_timestamp(), coalesce(e.schema_version, 1),
         coalesce(e.key, e.aggregate_type || ':' || e.aggregate_id, e.aggregate_id), e.aggregate_type, e.aggregate_id,
         e.tenant_id, e.deliver_at, nullif(sendoff.trim_json(e.metadata) collate "C", '{}'), sendoff.trim_json(e.payload)
  from (select unnest(event_id) as event_id, unnest(_payloads) as payload, unnest(_first_event_ids) as first_event_id,
               unnest(sendoff.expand_argument('event_type', event_type, _count)) as event_type,
               unnest(sendoff.expand_argument('key', key, _count)) as key,
               unnest(sendoff.expand_argument('source', source, _count)) as source,
               unnest(sendoff.expand_argument('metadata', metadata::text[], _count)) as metadata,
               unnest(sendoff.expand_argument('schema_version', schema_version, _count)) as schema_version,
               unnest(sendoff.expand_argument('aggregate_type', aggregate_type, _count)) as aggregate_type,
               unnest(sendoff.expand_argument('aggregate_id', aggregate_id, _count)) as aggregate_id,
               unnest(sendoff.expand_argument('tenant_id', tenant_id, _count)) as tenant_id,
               unnest(sendoff.expand_argument('deliver_at', deliver_at, _count)) as deliver_at) e
  where e.first_event_id is null;
  perform sendoff.notify_on_commit('');
  return array(select coalesce(first_id, id) from unnest(_first_event_ids, event_id) e (first_id, id));
end $$;

do $$
declare
  _type text;
  _old pg_proc;
  _successors text;
  _grant record;
begin
  -- Without these, a json or jsonb value for `metadata` would need a cast.
  foreach _type in array array['json', 'jsonb'] loop
    execute format($create$
      create function sendoff.publish(
        event_type text, payload anycompatible, metadata %s, key text default null, source text default null,
        schema_version integer default null, aggregate_type text default null, aggregate_id text default null,
        tenant_id text default null, event_id uuid default null, deliver_at timestamptz default null,
        max_payload_bytes integer default null, idempotency_key text default null
      ) returns uuid language sql as $body$
        select sendoff.publish(event_type, payload, key, source, metadata::text, schema_version, aggregate_type,
                               aggregate_id, tenant_id, event_id, deliver_at, max_payload_bytes, idempotency_key)
      $body$
    $create$, _type);
  end loop;

  for _old in
    select * from pg_proc where pronamespace = 'sendoff'::regnamespace and proname = 'publish' and pronargs = 12
  loop
    _successors := concat_ws(', ', regexp_replace(_old.oid::regprocedure::text, '[)]$', ',text)'),
                             case when _old.proargtypes[2] = 'text'::regtype then 'sendoff.publish_many' end);
    execute format('revoke all on function %s from public', _successors);
    for _grant in select * from aclexplode(coalesce(_old.proacl, acldefault('f', _old.proowner))) loop
      execute format('grant execute on function %s to %s %s', _successors,
                     case when _grant.grantee = 0 then 'public' else _grant.grantee::regrole::text end,
                     case when _grant.is_grantable then 'with grant option' end);
    end loop;
    execute format('drop function %s', _old.oid::regprocedure);
  end loop;
end $$;

-- Whoever could call `publish` must be able to call these, whatever the default privileges for new functions.
grant execute on function
  sendoff.insert_event, sendoff.is_utf8, sendoff.notify_on_commit, sendoff.raise_invalid_argument, sendoff.require_utf8,
  sendoff.require_length, sendoff.trim_json, sendoff.require_json, sendoff.validate_events, sendoff.to_array,
  sendoff.expand_argument, sendoff.validate_idempotency_keys, sendoff.claim_idempotency_keys to public;

------------------------------------------------------------------------------------------------------------------------
-- Lag in the views
--
-- An event is due from the later of `stored_at` and `deliver_at`, and counts as lag from then on.
------------------------------------------------------------------------------------------------------------------------

-- The committed events that have no position yet. In a restored copy the stored xids mean nothing until the next seal,
-- so it goes by id.
create function sendoff.list_unsealed_events()
returns table (event_type text, stored_at timestamptz, deliver_at timestamptz) language sql stable as $$
  select e.*
  from (select *, not xmin = sealed_by as restored from sendoff.seal order by last_position desc limit 1) s, lateral (
    select w.* from unnest(s.unseen) xids, lateral (
      select event_type, stored_at, deliver_at from sendoff.event
      where xid >= lower(xids)::text::xid8 and xid < coalesce(upper(xids), 9223372036854775807)::text::xid8
        and id + 0 > s.id_floor  -- "+ 0" keeps the planner off the primary key
      offset 0) w
    where not s.restored
    union all
    select event_type, stored_at, deliver_at from sendoff.event where s.restored and id > s.max_id
  ) e
$$;

create or replace function sendoff.unsealed(out events bigint, out oldest timestamptz) language sql stable
security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
  select count(*), min(stored_at) from sendoff.list_unsealed_events()
$$;

-- A consumer's unread events, within the limits of the library's own search. `due_count` includes the positions that
-- were not scanned. `lag_seconds` is infinite if the oldest due event may be among them.
--
-- SQL cannot compute an event's lane, so an event counts until every lane has passed it.
create function sendoff.measure_backlog(
  _consumer text, _now timestamptz, out due_count bigint, out delayed_count bigint, out lag_seconds float8
) language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
declare
  _chunk_size constant bigint := 10000;
  _max_search_positions constant bigint := 2000000;
  _max_count_positions constant bigint := 100000;
  _max_count_events constant bigint := 20000;
  _types text[] := (select types from sendoff.consumer where id = _consumer);
  _prefixes text[] := sendoff.prefixes(_types);
  _unread int8multirange := sendoff.through(sendoff.head())
    - sendoff.through((select pruned from sendoff.retention where only_row))
    - coalesce((select range_intersect_agg(finished) from sendoff.lane where consumer = _consumer), '{}');
  _window int8multirange;
  _chunk record;
  _earliest_due_at timestamptz;
  _scanned_count bigint := 0;
  _scan_limit bigint := _max_search_positions;
  _has_found_oldest boolean := false;
  _unsealed_count bigint;
begin
  due_count := 0;
  delayed_count := 0;
  while _unread <> '{}' and _scanned_count < _scan_limit
    and not (_has_found_oldest and due_count + delayed_count >= _max_count_events)
  loop
    _window := int8multirange(int8range(lower(_unread), lower(_unread) + _chunk_size));
    select count(*) filter (where deliver_at is null or deliver_at <= _now) as due_count, count(*) as event_count,
           min(greatest(stored_at, deliver_at)) as earliest_due_at, max(stored_at) as latest_stored_at
    into _chunk
    from unnest(_unread * _window) run, sendoff.entries(lower(run) - 1, upper(run) - lower(run))
    where event_type = any (_types) or event_type ^@ any (_prefixes);
    due_count := due_count + _chunk.due_count;
    delayed_count := delayed_count + _chunk.event_count - _chunk.due_count;
    _earliest_due_at := least(_earliest_due_at, _chunk.earliest_due_at);
    -- Later chunks were stored later, and no event is due before it is stored.
    if not _has_found_oldest and _earliest_due_at <= _chunk.latest_stored_at then
      _has_found_oldest := true;
      _scan_limit := _scanned_count + _max_count_positions;
    end if;
    _scanned_count := _scanned_count + _chunk_size;
    _unread := _unread - _window;
  end loop;
  due_count := due_count + (select coalesce(sum(upper(run) - lower(run)), 0) from unnest(_unread) run);

  -- These come in no order, so the oldest is known only if all of them were scanned.
  select count(*), count(*) filter (where is_match and deliver_at > _now) + delayed_count,
         count(*) filter (where is_match and (deliver_at is null or deliver_at <= _now)) + due_count,
         least(min(greatest(stored_at, deliver_at)) filter (where is_match), _earliest_due_at)
  into _unsealed_count, delayed_count, due_count, _earliest_due_at
  from (select *, event_type = any (_types) or event_type ^@ any (_prefixes) as is_match
        from sendoff.list_unsealed_events() limit _max_search_positions) unsealed;
  if _unsealed_count = _max_search_positions then
    due_count := due_count + (select events from sendoff.unsealed()) - _unsealed_count;
  end if;

  if not _has_found_oldest and (_unread <> '{}' or _unsealed_count = _max_search_positions) then
    lag_seconds := 'infinity';
  else
    lag_seconds := greatest(extract(epoch from _now - _earliest_due_at), 0);
  end if;
end $$;
-- Whoever may read the view must be able to call it, whatever the default privileges for new functions.
grant execute on function sendoff.measure_backlog to public;

-- `events_behind` counts the pending, retrying and held events of the consumer's types, and is never too low.
create or replace view sendoff.subscriber_lag as
with clock as materialized (select clock_timestamp() as now)
select c.id as subscriber, c.kind, c.paused, l.position,
       b.due_count + coalesce(f.due_count, 0) as events_behind,
       greatest(b.lag_seconds, extract(epoch from clock.now - f.earliest_due_at)::float8) as seconds_behind,
       coalesce(f.retrying, 0) as retrying, coalesce(f.held, 0) as held,
       b.delayed_count + coalesce(f.delayed, 0) as delayed, coalesce(f.dead, 0) as dead,
       (select count(*) from sendoff.worker where c.id = any (subscribers) and expires_at > clock.now) as workers
from clock cross join sendoff.consumer c
cross join lateral (
  select min(sendoff.finished_through(finished)) as position from sendoff.lane where consumer = c.id) l
cross join lateral sendoff.measure_backlog(c.id, clock.now) b
left join (
  select subscriber, count(*) filter (where is_due) as due_count,
         min(greatest(stored_at, deliver_at)) filter (where is_due) as earliest_due_at,
         count(*) filter (where state = 'retrying') as retrying, count(*) filter (where state = 'held') as held,
         count(*) filter (where state = 'delayed' and not is_due) as delayed,
         count(*) filter (where state = 'dead') as dead
  from (select subscriber, state, stored_at, deliver_at,
               state in ('retrying', 'held') or state = 'delayed' and due_at <= (select now from clock) as is_due
        from sendoff.failure where state <> 'resolved') unresolved
  group by subscriber) f on f.subscriber = c.id;

------------------------------------------------------------------------------------------------------------------------
-- Versions and settings
------------------------------------------------------------------------------------------------------------------------

-- In the order in which a transactional handler takes them, so that one of format 1 cannot deadlock with this script.
lock table sendoff.event, sendoff.trail in share row exclusive mode;
lock table sendoff.lane, sendoff.worker in access exclusive mode;

-- A read locks `event` and then `seal`, and a seal or a view does the reverse. So this keeps seals out, and releases
-- both tables before a wait for either can count as a deadlock.
do $$
declare
  _lock_timeout text := current_setting('lock_timeout');
begin
  perform pg_advisory_xact_lock('sendoff.seal'::regclass::oid::integer, 0);
  set local lock_timeout = '100ms';
  for _remaining_count in reverse 49 .. 0 loop
    begin
      lock table sendoff.event, sendoff.seal in access exclusive mode;
      exit;
    exception when lock_not_available then
      if _remaining_count = 0 then raise; end if;
    end;
  end loop;
  perform set_config('lock_timeout', _lock_timeout, true);
end $$;

-- Code that knows at least this format may use the schema. Null means the row's own version.
alter table sendoff.format_version add oldest_supported integer;
insert into sendoff.format_version (version, oldest_supported) values (2, 2);

-- Small values that all processes share, such as the retention policy.
create table sendoff.setting (
  name  text collate "C" primary key,
  value text not null
) with (fillfactor = 70);

-- A compare-and-set for each element of the parallel arrays, where null is an absent setting. Returns their results.
-- It writes in the order of the names, so that concurrent calls cannot deadlock.
create function sendoff.put_settings_if(_names text[], _expected text[], _values text[])
returns boolean[] language plpgsql as $$
declare
  _results boolean[] := array_fill(false, array[cardinality(_names)]);
  _write record;
begin
  for _write in
    select * from unnest(_names, _expected, _values) with ordinality w (name, expected, value, index)
    order by name collate "C", index
  loop
    if _write.expected is null and _write.value is null then
      perform where not exists (select from sendoff.setting where name = _write.name);
    elsif _write.expected is null then
      insert into sendoff.setting values (_write.name, _write.value) on conflict do nothing;
    elsif _write.value is null then
      delete from sendoff.setting where name = _write.name and value = _write.expected;
    else
      update sendoff.setting set value = _write.value where name = _write.name and value = _write.expected;
    end if;
    _results[_write.index] := found;
  end loop;
  return _results;
end $$;

-- Format 1 code neither checks the history nor reads the stored retention. Without these it can publish, but can take
-- no lease, store no progress and delete nothing.
drop function sendoff.heartbeat, sendoff.acquire, sendoff.advance;
drop type sendoff.lane_advance;
drop function sendoff.prune;
alter table sendoff.chore rename to job_lease;

-- The library now computes the status of each delivery row, its `place` included, and the types of each consumer.
drop function sendoff.promote, sendoff.write_rows, sendoff.rows_for, sendoff.apply_changes, sendoff.add_dead,
  sendoff.settle, sendoff.next_due, sendoff.due_in_lanes, sendoff.due, sendoff.not_covered, sendoff.lock_lanes,
  sendoff.set_types, sendoff.register, sendoff.amend;
drop type sendoff.change;
drop sequence sendoff.place;

-- Parallel arrays, with an element for each lane that another worker should own.
alter table sendoff.worker
  add declined_subscribers text[] not null default '{}', add declined_lanes integer[] not null default '{}';

------------------------------------------------------------------------------------------------------------------------
-- Grouping errors
------------------------------------------------------------------------------------------------------------------------

-- The line of a long `error` that says what went wrong, so that grouping reads no traceback. Null means all of `error`.
alter table sendoff.failure add cause text;

-- An error that someone edits by hand must neither stay in its old group nor leave its text behind.
create function sendoff.clear_cause() returns trigger language plpgsql as $$
begin
  new.cause := null;
  return new;
end $$;
create trigger clear_cause before update of error on sendoff.failure
for each row when (new.cause = old.cause and new.error is distinct from old.error
                   and strpos(coalesce(new.error, ''), new.cause) = 0)
execute function sendoff.clear_cause();

------------------------------------------------------------------------------------------------------------------------
-- Pruning
------------------------------------------------------------------------------------------------------------------------

-- Null means that the payload and the metadata are those of the event `outbox_id`, as for a held or delayed row.
alter table sendoff.failure alter payload drop not null;

-- Such a row is found through the log. With its random keys, this index would take a quarter of the time to hold an event.
drop index sendoff.failure_event;
create index failure_event on sendoff.failure (event_id) where payload is not null or state not in ('held', 'delayed');

-- Gives a copy of its payload and metadata to each delivery row that refers to a position in `_after + 1.._through`.
-- Returns false if one is locked, since waiting could deadlock with a checkpoint commit, or if an event is being cancelled.
create function sendoff.copy_referenced_events(_after bigint, _through bigint) returns boolean language plpgsql
set enable_seqscan = off set enable_hashjoin = off set enable_mergejoin = off as $$
declare
  _low bigint;
  _high bigint;
begin
  select min(low), max(high) into _low, _high from sendoff.spans(_after, _through - _after);
  perform from sendoff.event where id >= _low and id < _high and deliver_at is not null for share nowait;
  update sendoff.failure f
  set (metadata, payload) = (select metadata, payload from sendoff.event where id = f.outbox_id)
  where id = any (array(
    select id from sendoff.failure
    where outbox_id >= _low and outbox_id < _high and payload is null and log_position <= _through
    for no key update nowait));
  return true;
exception when lock_not_available then
  return false;
end $$;

-- Deletes about `_limit` of the oldest events that every lane has finished, and returns how many.
create function sendoff.prune_events(_through bigint, _age interval, _limit bigint) returns bigint
language plpgsql as $$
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
  -- A row is stored no later than the checkpoint that passes its position, so this sees all that refer to these events.
  if not sendoff.copy_referenced_events(_pruned, _through) then return 0; end if;

  for _span in select * from sendoff.spans(_pruned, _through - _pruned) loop
    delete from sendoff.event where id >= _span.low and id < _span.high;
  end loop;
  -- The newest seal stays: the next one starts from it.
  delete from sendoff.seal where last_position between _pruned and least(_through, _head - 1);
  delete from sendoff.fingerprint where block < _through / 8192;
  update sendoff.retention set pruned = _through where only_row;
  return _through - _pruned;
end $$;

------------------------------------------------------------------------------------------------------------------------
-- Cancelling
------------------------------------------------------------------------------------------------------------------------

create index event_delayed_id on sendoff.event (event_id) where deliver_at is not null;
create index event_delayed_key on sendoff.event (key collate "C") where deliver_at is not null;
-- A row with no payload is found through its event.
create index failure_delayed_key on sendoff.failure (key collate "C") where state = 'delayed' and payload is not null;

-- The delayed events with this id or key, those included that only a row has kept.
create function sendoff.find_delayed_events(_event_id uuid, _key text)
returns table (outbox_id bigint, due_at timestamptz) language sql stable as $$
  select id, deliver_at from sendoff.event where event_id = _event_id and deliver_at is not null
  union select id, deliver_at from sendoff.event where key collate "C" = _key and deliver_at is not null
  union select outbox_id, due_at from sendoff.failure
        where event_id = _event_id and payload is not null and (state = 'delayed') is true
  union select outbox_id, due_at from sendoff.failure
        where key collate "C" = _key and state = 'delayed' and payload is not null
$$;

-- Makes tombstones of the events with this id or key that are not due yet.
--
-- A consumer tries to lock a delayed event once that is due. So if it is still not due after this has locked it, no
-- consumer can deliver it before this transaction ends.
create function sendoff.cancel(
  event_id uuid default null, key text default null, out cancelled_count bigint, out too_late_count bigint
) language plpgsql set enable_seqscan = off set jit = off as $$
declare
  _ids bigint[];
  _now timestamptz := clock_timestamp();
begin
  if num_nonnulls(event_id, key) <> 1 then
    perform sendoff.raise_invalid_argument('give either event_id or key');
  end if;
  _ids := array(select outbox_id from sendoff.find_delayed_events(event_id, key) where due_at > _now);
  perform from sendoff.event where id = any (_ids) order by id for update;
  perform from sendoff.failure where outbox_id = any (_ids) order by id for update;
  _now := clock_timestamp();
  select coalesce(array_agg(outbox_id) filter (where due_at > _now and outbox_id in (select unnest(_ids))), '{}'),
         count(*) filter (where due_at <= _now)
  into _ids, too_late_count from sendoff.find_delayed_events(event_id, key);
  update sendoff.event set deliver_at = null, metadata = '"cancelled"', payload = 'null' where id = any (_ids);
  delete from sendoff.failure where outbox_id = any (_ids) and (state = 'delayed') is true;
  cancelled_count := cardinality(_ids);
end $$;

------------------------------------------------------------------------------------------------------------------------
-- Histories
--
-- A restore or a failover gives used positions to other events, and can undo stored progress. Each seal has a random
-- history_id, which readers present with their next read or commit. Each lane has a version, which every commit raises.
------------------------------------------------------------------------------------------------------------------------

-- A sequence would repeat its values after a restore. The time keeps it unique in a session that has called `setseed`.
create function sendoff.generate_random_id() returns bigint language sql as $$
  select hashfloat8extended(random(), (date_part('epoch', clock_timestamp()) * 1000000)::bigint)
$$;

-- In two steps, because a volatile default on a new column would rewrite the table.
alter table sendoff.seal add history_id bigint;
alter table sendoff.seal alter history_id set default sendoff.generate_random_id();

alter table sendoff.lane
  add version bigint not null default 0, drop server_start, alter token set default sendoff.generate_random_id();
alter table sendoff.worker drop server_start;
drop sequence sendoff.token;

-- Null if no seal ends at `_position`. A seal of format 1 is identified by its time.
create function sendoff.get_history_id(_position bigint) returns bigint language plpgsql stable as $$
begin
  return (select coalesce(history_id, (extract(epoch from sealed_at) * 1000000)::bigint)
          from sendoff.seal where last_position = _position);
end $$;

-- Every consumer has passed a pruned position, so nothing can be skipped by trusting one.
create function sendoff.has_anchor(_position bigint, _history_id bigint) returns boolean language plpgsql stable as $$
begin
  if sendoff.get_history_id(_position) = _history_id then return true; end if;
  return coalesce(_position <= (select pruned from sendoff.retention where only_row), false);
end $$;

-- Without --single-transaction, pg_restore loads the tables one by one, and adds each primary key after its rows.
create function sendoff.require_finished_restore() returns void language plpgsql stable as $$
declare
  _tables oid[] := array['sendoff.event', 'sendoff.seal', 'sendoff.retention', 'sendoff.failure', 'sendoff.consumer',
                         'sendoff.lane', 'sendoff.inbox', 'sendoff.setting', 'sendoff.trail',
                         'sendoff.pending_progress', 'sendoff.idempotency_key']::regclass[];
begin
  if (select count(*) from pg_index where indrelid = any (_tables) and indisprimary) < cardinality(_tables) then
    raise 'a table has no primary key, as during a restore that has not finished' using errcode = 'cannot_connect_now';
  end if;
  -- A data-only restore keeps the keys.
  if exists (select from pg_stat_progress_copy
             where datname = current_database() and relid = any (_tables) and command = 'COPY FROM') then
    raise 'a table is being loaded, as during a restore that has not finished' using errcode = 'cannot_connect_now';
  end if;
end $$;

-- After a restore from a dump, stored xids mean nothing. Stops publishers for a moment, and returns the highest id.
create or replace function sendoff.fence_restored_events(_max_id bigint) returns bigint language plpgsql
set lock_timeout = '3s' as $$
begin
  perform sendoff.require_finished_restore();
  -- Autovacuum yields only to a wait that outlasts deadlock_timeout, and publishers do not queue behind this one.
  lock table sendoff.event in share update exclusive mode;
  set local lock_timeout = '500ms';
  lock table sendoff.event in share mode;
  -- A copying tool may have left the sequences behind without changing the marker.
  perform setval('sendoff.sequence_marker', 1);
  perform sendoff.repair_sequences();
  return greatest(_max_id, (select max(id) from sendoff.event));
end $$;

------------------------------------------------------------------------------------------------------------------------
-- Sealing and reading the log
--
-- A worker's seal commits asynchronously. If a crash loses it, the next seal has another history_id, so the worker
-- reloads; and whatever the worker has stored since is later in the WAL, so it is lost too. Application code keeps
-- positions elsewhere, so it reads only up to the durable head.
------------------------------------------------------------------------------------------------------------------------

-- In the last row, the head of the last synchronous commit of a seal. Null means the row's own last_position.
alter table sendoff.seal add durable_position bigint;

-- The hash that selects the event's lane. SQL cannot compute it, so it is null unless the library inserted the event.
alter table sendoff.event add key_hash bigint;

-- With a stale hash, the owner of the event's lane would never read it.
create function sendoff.clear_key_hash() returns trigger language plpgsql as $$
begin
  new.key_hash := null;
  return new;
end $$;
create trigger clear_key_hash before update of key, event_id on sendoff.event
for each row execute function sendoff.clear_key_hash();

-- Gives a position to everything committed before the call. With `_is_durable`, its commit makes every position durable.
-- It writes nothing if there is nothing to do. It needs the planner settings of `seal`.
--
-- `previous` is the last seal before the call. `added` is the new one, if there is exactly one and its ids have no gap.
create function sendoff.seal_events(
  _is_durable boolean, out head bigint, out sealed boolean, out pruned bigint, out previous sendoff.seal,
  out added sendoff.seal
) language plpgsql as $$
declare
  _last record;
  _new record;
  _unseen int8multirange;
  _ended int8multirange;
  _placed int8multirange;
  _id_floor bigint;
  _now timestamptz;
  _durable_position bigint;
  _is_synchronous boolean := current_setting('synchronous_commit') <> 'off';
  _unused text;
begin
  if current_setting('transaction_isolation') <> 'read committed' or pg_current_xact_id_if_assigned() is not null then
    raise 'seal() needs a READ COMMITTED transaction of its own' using errcode = 'invalid_transaction_state';
  end if;
  _unused := pg_advisory_xact_lock('sendoff.seal'::regclass::oid::integer, 0) is null;
  select s as seal, not xmin = sealed_by as restored, pg_current_snapshot() as snapshot,
         (select r.pruned from sendoff.retention r where only_row)
  into _last from sendoff.seal s order by last_position desc limit 1;
  previous := _last.seal;
  pruned := _last.pruned;
  if _last.restored then
    previous.id_floor := sendoff.fence_restored_events(previous.max_id);
    select range_agg(int8range(low, high)) into _placed from sendoff.spans(0, previous.last_position);
    _last.snapshot := pg_current_snapshot();
  end if;

  _unseen := int8multirange(int8range(pg_snapshot_xmax(_last.snapshot)::text::bigint, null));
  if pg_snapshot_xmin(_last.snapshot) <> pg_snapshot_xmax(_last.snapshot) then
    select _unseen + coalesce(range_agg(int8range(running::text::bigint, running::text::bigint, '[]')), '{}')
    into _unseen from pg_snapshot_xip(_last.snapshot) running;
  end if;
  -- These transactions are over, so each statement below sees the same events of theirs.
  _ended := case when _last.restored then '{[0,)}' else previous.unseen - _unseen end;
  _id_floor := case when _last.restored then 0 else previous.id_floor end;

  select count(*) as size, min(id) as low, max(id) as high, max(size) as widest into _new
  from sendoff.written_by(_ended, _id_floor) where _placed is null or not id <@ _placed;
  head := previous.last_position + _new.size;
  sealed := _new.size > 0;
  _now := greatest(clock_timestamp(), previous.sealed_at);
  -- Where no other commit waits for the disk, only the seal keeps a crash from losing an event that was handled.
  _is_durable := _is_durable or not _is_synchronous;
  _durable_position := case when not _is_durable then coalesce(previous.durable_position, previous.last_position) end;

  if not sealed then
    if _last.restored then
      update sendoff.seal
      set unseen = _unseen, id_floor = previous.id_floor, durable_position = _durable_position, sealed_by = default
      where last_position = head;
    elsif _is_durable and previous.durable_position is not null then
      update sendoff.seal set durable_position = null, sealed_by = default where last_position = head;
    end if;
  elsif _new.high - _new.low + 1 = _new.size then
    insert into sendoff.seal (last_position, durable_position, size, max_id, id_floor, sealed_at, widest, ids, unseen)
    values (head, _durable_position, _new.size, greatest(previous.max_id, _new.high), previous.id_floor, _now, _new.widest,
            int8multirange(int8range(_new.low, _new.high, '[]')), _unseen)
    returning * into added;
  else
    -- In parts, because a read walks the runs of a seal from its start.
    insert into sendoff.seal (last_position, durable_position, size, max_id, id_floor, sealed_at, widest, ids, unseen)
    select previous.last_position + part * 1000 + sum(size), _durable_position, sum(size),
           greatest(previous.max_id, max(upper(run)) - 1), previous.id_floor, _now, max(widest), range_agg(run), _unseen
    from (
      select n / 1000 as part, int8range(min(id), max(id), '[]') as run, count(*) as size, max(size) as widest
      from (select id, size, row_number() over (order by id) - 1 as n
            from sendoff.written_by(_ended, _id_floor) where _placed is null or not id <@ _placed) numbered
      group by n / 1000, id - n
    ) runs group by part;
  end if;

  for _block in previous.last_position / 8192 .. head / 8192 - 1 loop
    insert into sendoff.fingerprint
    select _block, coalesce(string_agg(int4send(uuid_hash(event_id)), ''::bytea), '')
    from sendoff.entries(_block * 8192::bigint, 8192);
  end loop;

  if not (_is_durable and _is_synchronous) then
    _unused := set_config('synchronous_commit', case when _is_durable then 'local' else 'off' end, true);
  end if;
end $$;

create or replace function sendoff.seal(out pruned bigint, out head bigint, out sealed boolean) language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
begin
  select s.pruned, s.head, s.sealed into pruned, head, sealed from sendoff.seal_events(true) s;
end $$;

-- One row. Pruning commits synchronously, and may have deleted the seal that ends at durable_position.
create function sendoff.get_log_bounds()
returns table (pruned bigint, durable_head bigint, last_seal sendoff.seal) language sql stable as $$
  select r.pruned, greatest(coalesce((s).durable_position, (s).last_position), r.pruned), s
  from sendoff.retention r, (select s from sendoff.seal s order by last_position desc limit 1) last where only_row
$$;

-- Divides a page of the log into chunks of `_chunk_size` positions, each as the parallel arrays of its spans.
--
-- There is no row if the log does not have the anchor. Otherwise the last row has `log_state`: the pruned position, the
-- head, the page's anchor with its history_id, the last position of the page, and the time in Unix microseconds.
create function sendoff.plan_page(
  _after bigint, _count bigint, _bytes bigint, _anchor_position bigint, _anchor_history_id bigint, _chunk_size bigint,
  _is_durable boolean
) returns table (log_state bigint[], lows bigint[], highs bigint[], shifts bigint[]) language plpgsql stable rows 1 as $$
declare
  _log record;
  _last sendoff.seal;
  _span record;
  _head bigint;
  _history_id bigint;
  _through bigint;
  _low bigint;
  _high bigint;
  _free_count bigint := _chunk_size;
begin
  select * into _log from sendoff.get_log_bounds();
  _last := _log.last_seal;
  _head := case when _is_durable then _log.durable_head else _last.last_position end;
  _history_id := coalesce(case when _head = _last.last_position then _last.history_id end,
                          sendoff.get_history_id(_head), 0);
  if (_anchor_position = _head and _anchor_history_id = _history_id) is not true
    and not sendoff.has_anchor(_anchor_position, _anchor_history_id)
  then
    return;
  end if;

  _after := greatest(_after, _log.pruned);
  _count := least(_count, _head - _after);
  if _count > 0 then
    if _after < _last.last_position - _last.size or _count * _last.widest > _bytes then
      _count := sendoff.fitting(_after, _count, _bytes);
    end if;
    for _span in select * from sendoff.spans(_after, _count) loop
      _low := _span.low;
      while _low < _span.high loop
        if _free_count = 0 then
          return next;
          lows := null; highs := null; shifts := null; _free_count := _chunk_size;
        end if;
        _high := least(_span.high, _low + _free_count);
        lows := lows || _low; highs := highs || _high; shifts := shifts || _span.shift;
        _free_count := _free_count - (_high - _low);
        _low := _high;
      end loop;
    end loop;
    -- The reader skips what is missing up to `_through`, so that must exist: a restore may not have loaded the events yet.
    select id + _span.shift into _through from sendoff.event where id = _high - 1;
    if not found then
      select max(log_position) into _through from sendoff.entries(_after, _count);
    end if;
  end if;
  log_state := array[_log.pruned, _last.last_position, _head, _history_id, coalesce(_through, 0),
                     (extract(epoch from statement_timestamp()) * 1000000)::bigint];
  return next;
end $$;

-- One row, with an array in the binary format for each column of the matching entries of these spans.
--
-- An entry matches if its type is one of `_names` or starts with one of `_prefixes`, and `_remainders` flags the signed
-- remainder of its key_hash. A null `_names`, `_lane_count` or key_hash passes its condition.
create function sendoff.read_chunk(
  _lows bigint[], _highs bigint[], _shifts bigint[], _names text[], _prefixes text[], _lane_count bigint,
  _remainders boolean[]
) returns table (columns bytea[]) language sql stable as $$
  select array[
    array_send(array_agg(id + shift)), array_send(array_agg(id)), array_send(array_agg(stored_at)),
    array_send(array_agg(event_id)), array_send(array_agg(event_type)), array_send(array_agg(source)),
    array_send(array_agg(published_at)), array_send(array_agg(schema_version)), array_send(array_agg(key)),
    array_send(array_agg(aggregate_type)), array_send(array_agg(aggregate_id)), array_send(array_agg(tenant_id)),
    array_send(array_agg(deliver_at)), array_send(array_agg(metadata)), array_send(array_agg(payload))]
  from (select unnest(_lows) as low, unnest(_highs) as high, unnest(_shifts) as shift) span, lateral (
    select * from sendoff.event
    where id >= span.low and id < span.high and _remainders[key_hash % _lane_count + _lane_count] is not false
      and (_names is null or event_type = any (_names) or event_type ^@ any (_prefixes))
    order by id offset 0) e
$$;

-- A row for each chunk of `plan_page`.
create function sendoff.read_page(
  _after bigint, _count bigint, _bytes bigint, _anchor_position bigint, _anchor_history_id bigint, _names text[],
  _prefixes text[], _lane_count bigint, _remainders boolean[], _chunk_size bigint, _is_durable boolean
) returns table (log_state bigint[], columns bytea[]) language sql stable as $$
  select log_state, (select * from sendoff.read_chunk(lows, highs, shifts, _names, _prefixes, _lane_count, _remainders))
  from sendoff.plan_page(_after, _count, _bytes, _anchor_position, _anchor_history_id, _chunk_size, _is_durable)
$$;

-- The seal commits before the read, so a client that freezes while it receives the page holds no lock.
create procedure sendoff.seal_and_read_page(
  _after bigint, _count bigint, _bytes bigint, _anchor_position bigint, _anchor_history_id bigint, _names text[],
  _prefixes text[], _lane_count bigint, _remainders boolean[], out log_state bigint[], out columns bytea[]
) language plpgsql as $$
declare
  _result record := sendoff.seal_events(false);
  _previous sendoff.seal := _result.previous;
  _added sendoff.seal := _result.added;
begin
  commit;
  -- For a reader that was at the head, the page is the new seal. Planning it would take as long as sealing did.
  if (_after, _anchor_position, _anchor_history_id) = (_previous.last_position, _after, _previous.history_id)
    and _added.size <= _count and _added.size * _added.widest <= _bytes
  then
    select array[_result.pruned, _result.head, _result.head, _added.history_id, _result.head,
                 (extract(epoch from statement_timestamp()) * 1000000)::bigint], chunk.columns
    into log_state, columns
    from sendoff.read_chunk(array[lower(_added.ids)], array[upper(_added.ids)], array[_after + 1 - lower(_added.ids)],
                            _names, _prefixes, _lane_count, _remainders) chunk;
    return;
  end if;
  select * into log_state, columns from sendoff.read_page(
    _after, _count, _bytes, _anchor_position, _anchor_history_id, _names, _prefixes, _lane_count, _remainders, _count, false);
end $$;

-- Whoever could call `seal` must be able to call the first. A grant on all functions leaves out the second.
grant execute on routine sendoff.seal_events, sendoff.seal_and_read_page to public;

------------------------------------------------------------------------------------------------------------------------
-- Leases and the fence
------------------------------------------------------------------------------------------------------------------------

-- Above read committed, a handler's transaction cannot update a lane that another commit has changed since its snapshot.
-- So it only locks the lane's key, and inserts its progress here. Right after its commit, it moves that to the lane.
create table sendoff.pending_progress (
  consumer  text collate "C" not null,
  lane      integer not null,
  commit_id uuid not null,
  token     bigint not null,
  finished  int8multirange not null,
  primary key (consumer, lane, commit_id)
);

-- Makes `token` a key column. `for key share` then conflicts with a change of the lease, and not with one of progress.
create unique index lane_lease on sendoff.lane (consumer, lane, token);

-- Deletes and returns what a crash left there. Call it with the lane locked `for update`, before the token changes.
create function sendoff.take_pending_progress(_consumer text, _lane integer, _token bigint)
returns int8multirange language sql as $$
  with deleted as (delete from sendoff.pending_progress where consumer = _consumer and lane = _lane returning *)
  select coalesce(range_agg(run), '{}') from deleted, unnest(finished) run where token = _token
$$;

-- The key of the advisory lock that an update of the consumer takes, and that handlers share from the fence on.
create function sendoff.get_update_lock_key(_consumer text) returns bigint language sql stable as $$
  select hashtextextended(_consumer collate "C", 'sendoff.consumer'::regclass::oid::bigint)
$$;

-- Takes the consumer's lock for a shared commit, and returns its key; null if it was not granted in time. It then lowers
-- `lock_timeout`, so that this transaction fails before one that waits for it looks for a deadlock.
create function sendoff.lock_shared_commit(_consumer text) returns bigint language plpgsql as $$
declare
  _key bigint := hashtextextended(_consumer collate "C", 'sendoff.lane'::regclass::oid::bigint);
  _timeout interval := least(current_setting('deadlock_timeout')::interval / 10, '100 ms',
                             nullif(current_setting('lock_timeout')::interval, '0'));
begin
  set local lock_timeout = '900ms';
  perform pg_advisory_xact_lock(_key);
  perform set_config('lock_timeout', ceil(extract(epoch from _timeout) * 1000)::text, true);
  return _key;
exception when lock_not_available or query_canceled then
  return null;
end $$;

-- The claims are parallel arrays. Returns a row for each lane acquired, or one with no lane; none if there is no such
-- consumer.
create function sendoff.acquire_lanes(_id text, _worker uuid, _lanes integer[], _tokens bigint[], _crashes bigint[])
returns table (kind text, types text[], paused boolean, acquired sendoff.lane) language plpgsql as $$
declare
  _expired_workers uuid[] := array(
    select distinct owner from sendoff.lane
    where consumer = _id and token = _tokens[array_position(_lanes, lane)] and owner <> _worker
      and not sendoff.is_live(owner));
  _locked_lanes integer[];
begin
  perform sendoff.require_finished_restore();
  if _expired_workers <> '{}' then perform sendoff.end_deliveries(_expired_workers); end if;
  _locked_lanes := array(
    select lane from sendoff.lane
    where consumer = _id and token = _tokens[array_position(_lanes, lane)]
      and (owner = _worker or not sendoff.is_live(owner))
    order by lane for update);
  -- Checks again, because the wait for a lock may have hidden a heartbeat.
  return query
    with updated as (
      update sendoff.lane l set owner = _worker, token = default, crashes = _crashes[array_position(_lanes, lane)],
                                finished = finished + sendoff.take_pending_progress(_id, lane, token)
      where consumer = _id and lane = any (_locked_lanes) and (owner = _worker or not sendoff.is_live(owner))
      returning l as state
    )
    select c.kind, c.types, c.paused, updated.state from sendoff.consumer c left join updated on true where c.id = _id;
end $$;

create type sendoff.lane_commit as (
  lane integer, token bigint, min_version bigint, finished int8multirange, processed bigint, last_position bigint,
  last_event_id uuid, last_event_type text, consumer_state text, clears_crashes boolean, releases_lane boolean
);

-- Locks and writes the lanes, and returns their new versions. It writes nothing and returns a `refusal` unless the log
-- has the anchor, every lane has this worker, its token and at least its min_version, and the consumer has `_types`.
--
-- A handler's transaction is also refused while the consumer is paused. Above read committed, it stores pending progress
-- under `_commit_id` and gets no versions. A second call with that id, and without `_is_handler`, then writes the lanes.
create function sendoff.commit_checkpoint(
  _consumer text, _worker uuid, _anchor_position bigint, _anchor_history_id bigint, _types text[],
  _lanes sendoff.lane_commit[], _is_handler boolean, _commit_id uuid, out versions bigint[], out refusal text
) language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
set lock_timeout = '5s' as $$
declare
  _has_snapshot boolean := current_setting('transaction_isolation') in ('repeatable read', 'serializable');
  _versions bigint[];
  _is_paused boolean;
  _has_types boolean;
begin
  -- A caller that freezes before its commit must not keep the lanes from a successor.
  perform set_config('idle_in_transaction_session_timeout', '3s', true);
  -- A handler does not wait for an update of the consumer, whose transaction may need the handler's row locks.
  if _is_handler and not pg_try_advisory_xact_lock_shared(sendoff.get_update_lock_key(_consumer)) then
    refusal := 'paused';
    return;
  end if;

  if _has_snapshot then
    -- Each lock raises a serialization failure if the snapshot misses an update of the consumer, or a new token.
    perform from sendoff.consumer where id = _consumer for share;
    select coalesce(array_agg(locked.version), '{}') into _versions
    from (select lane, token, min_version from unnest(_lanes) order by lane) a, lateral (
      select version from sendoff.lane
      where consumer = _consumer and lane = a.lane and owner = _worker and token = a.token and version >= a.min_version
      for key share) locked;
  else
    select coalesce(array_agg(locked.version + 1 order by a.ordinality), '{}') into _versions
    from (select lane, token, min_version, ordinality from unnest(_lanes) with ordinality order by lane) a, lateral (
      select version from sendoff.lane
      where consumer = _consumer and lane = a.lane and owner = _worker and token = a.token and version >= a.min_version
      for no key update) locked;
  end if;
  if cardinality(_versions) <> cardinality(_lanes) or not sendoff.has_anchor(_anchor_position, _anchor_history_id) then
    refusal := 'lease_lost';
    return;
  end if;
  -- An update of the consumer locks the lanes too, so it either shows here or waits. Format 1 stored `types` in any order.
  if _is_handler or _types is not null then
    select paused, types @> _types and types <@ _types into _is_paused, _has_types
    from sendoff.consumer where id = _consumer;
    refusal := case when _is_handler and _is_paused then 'paused'
                    when _types is not null and _has_types is not true then 'types_changed' end;
    if refusal is not null then return; end if;
  end if;

  if _has_snapshot then
    insert into sendoff.pending_progress select _consumer, lane, _commit_id, token, finished from unnest(_lanes);
    versions := '{}';
    return;
  elsif _commit_id is not null and not _is_handler then
    delete from sendoff.pending_progress p using unnest(_lanes) a
    where p.consumer = _consumer and p.lane = a.lane and p.commit_id = _commit_id;
    if not found then
      refusal := 'lease_lost';
      return;
    end if;
  end if;
  if exists (select from unnest(_lanes) where releases_lane) then
    -- Waits for a handler that was cancelled in its commit.
    perform from sendoff.lane
    where consumer = _consumer and lane = any (array(select lane from unnest(_lanes) where releases_lane))
    order by lane for update;
    update sendoff.lane l set finished = l.finished + sendoff.take_pending_progress(_consumer, l.lane, l.token)
    from unnest(_lanes) a where l.consumer = _consumer and l.lane = a.lane and a.releases_lane;
  end if;
  update sendoff.lane l
  set finished = l.finished + a.finished, processed = greatest(l.processed, a.processed), version = l.version + 1,
      last_position = coalesce(a.last_position, l.last_position),
      last_event_id = coalesce(a.last_event_id, l.last_event_id),
      last_event_type = coalesce(a.last_event_type, l.last_event_type), memo = coalesce(a.consumer_state, l.memo),
      crashes = case when a.clears_crashes then 0 else l.crashes end,
      owner = case when not a.releases_lane then l.owner end,
      token = case when a.releases_lane then sendoff.generate_random_id() else l.token end, updated_at = default
  from unnest(_lanes) a where l.consumer = _consumer and l.lane = a.lane;
  versions := _versions;
end $$;

------------------------------------------------------------------------------------------------------------------------
-- Sequences
--
-- Logical replication copies rows but not sequences, so the first insert after a cutover would reuse an id. Every
-- insert checks a marker first, and repairs the sequences if it is stale.
------------------------------------------------------------------------------------------------------------------------

-- Its last value is the OID of the event table once the other sequences are known to be ahead of the rows. It is a
-- sequence so that it is left behind with them, and so that reading it makes no serializable transaction fail.
create sequence sendoff.sequence_marker;

create function sendoff.repair_sequences() returns void language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  _marker bigint := 'sendoff.event'::regclass::oid;
begin
  perform pg_advisory_xact_lock('sendoff.sequence_marker'::regclass::oid::integer, 0);
  -- Only the first caller reads the tables. Serializable transactions that all read them would abort each other.
  if pg_sequence_last_value('sendoff.sequence_marker') is distinct from _marker then
    perform setval(sequence, highest)
    from (values
      (pg_get_serial_sequence('sendoff.event', 'id'), greatest(
        (select max(id) from sendoff.event), (select max(max_id) from sendoff.seal),
        (select max(outbox_id) from sendoff.failure))),
      (pg_get_serial_sequence('sendoff.failure', 'id'), (select max(id) from sendoff.failure)),
      (pg_get_serial_sequence('sendoff.trail', 'id'), (select max(id) from sendoff.trail))
    ) used (sequence, highest)
    where coalesce(pg_sequence_last_value(sequence::regclass), 0) < highest;
    perform setval('sendoff.sequence_marker', _marker);
  end if;
  -- Rolling back this block keeps what setval did, and releases the lock before the caller's transaction ends.
  raise sqlstate 'SO001';
exception when sqlstate 'SO001' then
  null;
end $$;

do $$ begin perform sendoff.repair_sequences(); end $$;

-- These two use their owner's rights, so that a role that publishes needs only `insert` on the event table.
--
-- This one must qualify every function, operator and type. Setting `search_path` would add a tenth to each insert.
create function sendoff.check_sequences() returns trigger language plpgsql security definer as $$
begin
  if pg_catalog.pg_sequence_last_value('sendoff.sequence_marker')
     operator(pg_catalog.=) 'sendoff.event'::pg_catalog.regclass::pg_catalog.int8 then
    return null;
  end if;
  perform sendoff.repair_sequences();
  return null;
end $$;

create function sendoff.invalidate_sequence_marker() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
begin
  if pg_sequence_last_value('sendoff.sequence_marker') <> 1 then perform setval('sendoff.sequence_marker', 1); end if;
  return null;
end $$;

do $$
declare
  _table regclass;
begin
  foreach _table in array array['sendoff.event', 'sendoff.failure', 'sendoff.trail'] loop
    execute format($create$
      create trigger check_sequences before insert on %1$s execute function sendoff.check_sequences();
      -- It fires only for replicated rows, which arrive with their ids: a server can be a target more than once.
      create trigger invalidate_sequence_marker after insert on %1$s
      for each row execute function sendoff.invalidate_sequence_marker();
      alter table %1$s enable replica trigger invalidate_sequence_marker;
    $create$, _table);
  end loop;
end $$;

-- `restart identity` would reuse ids that seals still refer to.
create trigger invalidate_sequence_marker_on_truncate after truncate on sendoff.event
execute function sendoff.invalidate_sequence_marker();

------------------------------------------------------------------------------------------------------------------------
-- Emptied tables
------------------------------------------------------------------------------------------------------------------------

-- Restores the rows that the scripts insert, after a TRUNCATE or a schema-only dump. It writes nothing if none is
-- missing. Returns null, or the reason why a repair could skip or repeat events.
create function sendoff.repair_tables() returns text language plpgsql as $$
begin
  if not exists (select from sendoff.format_version where version >= 2) then
    insert into sendoff.format_version (version, oldest_supported) values (1, null), (2, 2) on conflict do nothing;
  end if;
  if exists (select from sendoff.consumer c full join sendoff.lane l on l.consumer = c.id
             where c.id is null or l.consumer is null) then
    return 'the tables `consumer` and `lane` do not list the same consumers';
  end if;

  if not exists (select from sendoff.seal) then
    if exists (select from sendoff.lane where finished <> '{}') or exists (select from sendoff.failure) then
      return 'the table `seal` is empty, but `lane` or `failure` refers to its positions';
    end if;
    delete from sendoff.fingerprint;
    delete from sendoff.retention;
    -- A sealed_by that differs from xmin makes the next seal take every event, whichever cluster wrote it.
    insert into sendoff.seal values (0, 0, 0, 0, now(), '0', 0, '{}', '{[0,)}');
    perform setval('sendoff.sequence_marker', 1);
  end if;
  if not exists (select from sendoff.retention) then
    insert into sendoff.retention select true, min(last_position - size) from sendoff.seal;
  end if;

  -- If only the events were deleted, readers would wait for their positions.
  if exists (select from sendoff.retention where pruned < sendoff.head()
             and not exists (select from sendoff.event where id <= (select max(max_id) from sendoff.seal))) then
    update sendoff.retention set pruned = sendoff.head()
    where not exists (select from sendoff.event where id <= (select max(max_id) from sendoff.seal));
    perform setval('sendoff.sequence_marker', 1);
  end if;
  return null;
end $$;

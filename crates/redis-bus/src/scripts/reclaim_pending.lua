-- Runs before each read: repairs the group, and claims the oldest entries that no live replica holds.
-- Takes the limit, the order, the partition's index, 1 if the replicas divide the partitions, 1 if this replica is
-- stalled, then its type patterns. Returns a `GroupStatus`, or nil after an unsubscribe.

local STATE_SAMPLE_SIZE = 8
-- Three of a waiting replica's longest poll intervals.
local HANDOVER_REQUEST_MILLIS = 1500
local partition_index, divides_partitions, is_stalled = tonumber(ARGV[8]), ARGV[9] == '1', ARGV[10] == '1'

if redis.call('EXPIRE', tombstone_key, TOMBSTONE_TTL_SECONDS) == 1 then return false end
refresh_heartbeat()
local own_types = register_types(11)

local now, joined_at, returned_at = get_time_millis(), unpack(redis.call('HMGET', heartbeat_key, 'joined', 'returned'))
-- An outage of Redis that expired this replica's heartbeat has expired the others' too. They get time to reconnect.
local may_reclaim = not returned_at or now - returned_at >= reclaim_after

local function matches_any(patterns, event_type)
  for _, pattern in ipairs(patterns) do
    local prefix = pattern:match('^(.*)%*$')
    if pattern == event_type or (prefix and event_type:sub(1, #prefix) == prefix) then return true end
  end
  return false
end

-- Whether the oldest entry of the placeholder `name` has another type than the one in that name. It then waited only
-- for an earlier entry of its key, which has been handled.
local function is_unblocked(key, name, event_type)
  local oldest = redis.call('XPENDING', key, group, '-', '+', 1, name)[1]
  local entry = oldest and redis.call('XRANGE', key, oldest[1], oldest[1])[1]
  return entry and to_map(entry[2]).event_type ~= event_type
end

-- How many crashes to add to the entries of the consumer `other`; nil if this replica may not claim them.
local function get_crash_increment(key, other)
  if other.name == RELEASED then return 0 end
  local event_type = strip_prefix(other.name, DEFERRED_PREFIX)
  if event_type then
    -- A type that is no longer registered is claimed too, to be acknowledged.
    local is_registered = matches_any(redis.call('SMEMBERS', types_key), event_type)
    return (matches_any(own_types, event_type) or not is_registered or is_unblocked(key, other.name, event_type))
      and 0 or nil
  end
  -- A consumer in another language has no heartbeat key, so its idle time alone decides.
  if may_reclaim and other.idle >= reclaim_after and redis.call('EXISTS', heartbeat_prefix .. other.name) == 0 then
    return 1
  end
end

-- Whether `other` has been inactive since this replica's first heartbeat. It may be this replica's crashed predecessor.
local function is_suspected_dead(other)
  local seen_at = redis.call('HGET', heartbeat_prefix .. other.name, 'seen')
  -- For a replica only the heartbeat counts: a restart of Redis can reset the idle time of a dead consumer.
  if not seen_at and other.name:match('^sendoff:') then return true end
  return tonumber(seen_at or now - other.idle) <= tonumber(joined_at or returned_at)
end

local pending_count, blocking_names, has_deferred_entries = 0, {}, false

-- Returns the consumers whose entries this replica may claim. Updates the three variables above.
local function scan_consumers(key, consumers)
  local claimable_consumers = {}
  for _, other in ipairs(consumers) do
    local is_deferred = strip_prefix(other.name, DEFERRED_PREFIX) ~= nil
    other.crash_increment = get_crash_increment(key, other)
    if other.name == consumer then
      pending_count = pending_count + other.pending
    elseif other.crash_increment then
      claimable_consumers[#claimable_consumers + 1] = other
      has_deferred_entries = has_deferred_entries or (is_deferred and other.pending > 0)
    elseif other.pending > 0 and not is_deferred and (is_ordered or is_suspected_dead(other)) then
      blocking_names[#blocking_names + 1] = other.name
    end
  end
  return claimable_consumers
end

-- The live replicas take the partitions in turn, by name. Each partition sees the same replicas, so the shares are even.
-- This only balances the load: the order does not depend on the replicas agreeing.
local function is_assigned_here(consumers)
  local rank, replica_count = 0, 1
  for _, other in ipairs(consumers) do
    if other.name ~= consumer and redis.call('EXISTS', heartbeat_prefix .. other.name) == 1 then
      replica_count = replica_count + 1
      if other.name < consumer then rank = rank + 1 end
    end
  end
  return partition_index % replica_count == rank
end

-- `batch` only measures the entries here. Each claimed entry counts a crash if this replica dies, so none is claimed
-- beyond the limit.
local function claim_entries(key, claimable_consumers)
  local candidates = {}
  for _, other in ipairs(claimable_consumers) do
    if other.pending == 0 then
      redis.call('XGROUP', 'DELCONSUMER', key, group, other.name)
    elseif not is_batch_full() then
      for _, entry in ipairs(redis.call('XPENDING', key, group, '-', '+', max_count - #batch, other.name)) do
        local id, delivery_count = entry[1], entry[4] + other.crash_increment
        candidates[#candidates + 1] = { id = id, sort_key = to_sort_key(id), delivery_count = delivery_count }
      end
    end
  end
  table.sort(candidates, function(a, b) return a.sort_key < b.sort_key end)
  for _, candidate in ipairs(candidates) do
    if is_batch_full() then break end
    add_to_batch_by_id(key, candidate.id)
    assign_entry(key, candidate.id, consumer, candidate.delivery_count)
  end
end

-- A state is orphaned if its entry was deleted or lost, or was acknowledged by a client that did not know the state,
-- such as a replica that had been frozen. Each call checks a sample.
local function delete_orphaned_states()
  for _, message_id in ipairs(redis.call('HRANDFIELD', states_key, STATE_SAMPLE_SIZE)) do
    local replay_id = strip_prefix(message_id, REPLAY_ID_PREFIX)
    local id = replay_id or message_id
    if not (id:match('^%d+%-%d+$') and find_pending_entry(replay_id and replays_key or events_key, id)) then
      redis.call('HDEL', states_key, message_id)
    end
  end
end

local function has_any_deferred_entry(consumers)
  for _, other in ipairs(consumers) do
    if other.pending > 0 and strip_prefix(other.name, DEFERRED_PREFIX) then return true end
  end
  return false
end

-- Whether another replica waits to claim deferred entries. It cannot while this one holds any entry.
local function is_handover_requested(consumers)
  for _, other in ipairs(consumers) do
    local requested_at = other.name ~= consumer and redis.call('HGET', heartbeat_prefix .. other.name, 'requested')
    if requested_at and now - requested_at < HANDOVER_REQUEST_MILLIS then return true end
  end
  return false
end

-- Every entry of a stream that was lost is new, so a missing group restarts at the beginning.
local events_group, is_recreated = ensure_group(events_key, '0')
local replays_group = ensure_group(replays_key, '0')
-- So that the other replicas count this one, also after they have presumed it dead.
redis.call('XGROUP', 'CREATECONSUMER', events_key, group, consumer)
local consumers = list_consumers(events_key, group)
local replay_consumers = scan_consumers(replays_key, list_consumers(replays_key, group))
local event_consumers = scan_consumers(events_key, consumers)
local must_wait = #blocking_names > 0
-- To hand a partition over, a replica stops reading and finishes what it holds. Behind a failing or stuck entry that
-- would stop every other key, so it then keeps the partition.
local is_deferring = has_any_deferred_entry(consumers)
local is_own_turn = (not divides_partitions or is_assigned_here(consumers))
  and not (is_ordered and is_deferring and is_handover_requested(consumers))
local may_read = is_own_turn
  or (pending_count > 0 and (is_stalled or redis.call('EXISTS', states_key) == 1))
-- Released entries wait too: the suspected consumer may have crashed after claiming only the oldest of them. Deferred
-- entries are claimed in any partition, because its assigned replica may not take their type.
if not must_wait and (may_read or has_deferred_entries) then
  claim_entries(replays_key, replay_consumers)
  claim_entries(events_key, event_consumers)
end
if must_wait and has_deferred_entries then redis.call('HSET', heartbeat_key, 'requested', now) end
if not is_deferring then redis.call('DEL', deferred_key) end
delete_orphaned_states()
return {
  is_recreated and 1 or 0,
  must_wait and 1 or 0,
  may_read and 1 or 0,
  is_ordered and must_wait and is_behind_any(blocking_names) and 1 or 0,
  #batch,
  pending_count,
  find_first_unread_id(replays_key, replays_group) and 1 or 0,
  { replays_group['last-delivered-id'], events_group['last-delivered-id'] },
}

-- Comes second in every script about one subscriber. A script's own arguments start at ARGV[5].

local events_key, replays_key, types_key, tombstone_key, dead_letters_key, states_key, deferred_key = unpack(KEYS)
local group, consumer, heartbeat_prefix, reclaim_after = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])
local heartbeat_key = heartbeat_prefix .. consumer

-- Placeholder consumers. They hold entries for any replica, or for one that handles the event type in the name.
local RELEASED, DEFERRED_PREFIX = 'handed-back', 'waiting:'
local TOMBSTONE_TTL_SECONDS = 86400
-- As in `StreamKind::format_message_id`.
local REPLAY_ID_PREFIX = 'replay:'

-- The key is a hash of times: `seen` is the last heartbeat, and `joined` or `returned` the first since the key was
-- created. Redis lets a script that has begun to write continue at `maxmemory`, so a full server can still be drained.
local function refresh_heartbeat(start_field)
  if redis.call('PEXPIRE', heartbeat_key, reclaim_after) == 0 then
    redis.call('HSET', heartbeat_key, start_field or 'returned', get_time_millis())
    redis.call('PEXPIRE', heartbeat_key, reclaim_after)
  end
  redis.call('HSET', heartbeat_key, 'seen', get_time_millis())
end

-- Returns the group's description, and whether it had to be created.
local function ensure_group(key, start_id)
  local info = find_group(key, group)
  if info then return info, false end
  redis.call('XGROUP', 'CREATE', key, group, start_id, 'MKSTREAM')
  return find_group(key, group), true
end

-- Returns `{ id, consumer, idle time, delivery count }` or nil. The optional third argument is the required owner.
local function find_pending_entry(key, id, ...)
  return redis.call('XPENDING', key, group, id, id, 1, ...)[1]
end

-- `delivery_count` is kept at one more than the number of replicas that crashed while they held the entry.
local function assign_entry(key, id, owner, delivery_count)
  redis.call('XCLAIM', key, group, owner, 0, id, 'RETRYCOUNT', delivery_count, 'JUSTID')
end

-- The entry's field in `states_key`.
local function format_message_id(key, id)
  return key == replays_key and REPLAY_ID_PREFIX .. id or id
end

-- Adds the patterns from ARGV[first_index] on to the subscriber's types, and returns them.
local function register_types(first_index)
  local patterns = {}
  for i = first_index, #ARGV do
    patterns[#patterns + 1] = ARGV[i]
    redis.call('SADD', types_key, ARGV[i])
  end
  return patterns
end


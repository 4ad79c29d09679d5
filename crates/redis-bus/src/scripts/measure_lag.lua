-- Measures every group of the stream, and writes nothing. Takes the prefixes of the replay streams and of the heartbeats.
-- Returns a row for each: its name, its lag in entries, 1 if that is an upper bound, the age of the oldest of them in
-- milliseconds, and its live replicas.

local events_key, replays_prefix, heartbeat_prefix = KEYS[1], ARGV[1], ARGV[2]
local MAX_COUNTED_ENTRIES, MAX_COUNTED_BYTES, COUNT_STEP = 1000, 4 * 1024 * 1024, 4

-- Returns the count, and whether it is only an upper bound.
local function count_unread(key, info)
  local length = redis.call('XLEN', key)
  -- Redis 6.2 has no `lag`, and later versions have none after a deletion, or until a new group catches up.
  if info.lag then return math.max(1, math.min(info.lag, length)), false end
  local count, bytes, after_id = 0, 0, info['last-delivered-id']
  while count < MAX_COUNTED_ENTRIES and bytes < MAX_COUNTED_BYTES do
    local entries = redis.call('XRANGE', key, '(' .. after_id, '+', 'COUNT', COUNT_STEP)
    count = count + #entries
    if #entries < COUNT_STEP then return count, false end
    bytes, after_id = bytes + #cmsgpack.pack(entries), entries[#entries][1]
  end
  return length, true
end

local function count_replicas(name)
  local count = 0
  for _, info in ipairs(list_consumers(events_key, name)) do
    count = count + redis.call('EXISTS', heartbeat_prefix .. info.name)
  end
  return count
end

local now = get_time_millis()

local function measure_age(id)
  return math.max(0, now - tonumber(id:match('^%d+')))
end

local function measure_group(events_group)
  local name, lag, is_capped, age = events_group.name, 0, false, 0
  local replays_key = replays_prefix .. name
  for key, info in pairs({ [events_key] = events_group, [replays_key] = find_group(replays_key, name) }) do
    if info.pending > 0 then
      lag, age = lag + info.pending, math.max(age, measure_age(redis.call('XPENDING', key, name)[2]))
    end
    local unread_id = find_first_unread_id(key, info)
    if unread_id then
      local count, is_upper_bound = count_unread(key, info)
      lag, is_capped, age = lag + count, is_capped or is_upper_bound, math.max(age, measure_age(unread_id))
    end
  end
  return { name, lag, is_capped and 1 or 0, age, count_replicas(name) }
end

local rows = {}
if redis.call('EXISTS', events_key) == 1 then
  for index, info in ipairs(list_groups(events_key)) do
    rows[index] = measure_group(info)
  end
end
return rows

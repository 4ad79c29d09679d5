-- Keeps each key in order between replicas, if ARGV[7] is 1. The pending entries are the lock: an ordered replica takes
-- no entry while another consumer holds one. The check is atomic with the read, so it needs no lease or fencing token.

local is_ordered = ARGV[7] == '1'

-- Deferred entries do not count, because no replica with wider types may ever come. They hold back only their own keys.
local function is_held_by_other(key)
  for _, holder in ipairs(redis.call('XPENDING', key, group)[4] or {}) do
    if holder[1] ~= consumer and not strip_prefix(holder[1], DEFERRED_PREFIX) then return true end
  end
  return false
end

-- Whether one of the consumers in `names` holds an event that is older than this replica's. It took the oldest part of
-- them while this replica was presumed dead, so the rest must wait for it.
local function is_behind_any(names)
  local function find_oldest_key(name)
    local entry = redis.call('XPENDING', events_key, group, '-', '+', 1, name)[1]
    return entry and to_sort_key(entry[1])
  end
  local own_key = find_oldest_key(consumer)
  for _, name in ipairs(own_key and names or {}) do
    if (find_oldest_key(name) or own_key) < own_key then return true end
  end
  return false
end


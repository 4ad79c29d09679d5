-- Reserves entries for a replica that handles their type, together with the later entries of their keys.
-- Takes the stream, then for each entry, oldest first: its id, its type if this replica does not handle it, and its order
-- key if it has one. Returns the ids of the entries that this replica still holds.

local key, held_ids = ARGV[5], {}
local SORT_KEY_LENGTH = 40

-- `deferred_key` sorts the deferred entries by order key and then by id. Returns the consumer of the last one before
-- `member` that is still deferred, and removes those that are not.
local function find_blocking_consumer(prefix, member)
  while true do
    local previous = redis.call('ZRANGE', deferred_key, '(' .. member, '[' .. prefix, 'BYLEX', 'REV', 'LIMIT', 0, 1)[1]
    if not previous then return end
    local entry = find_pending_entry(key, previous:sub(#prefix + SORT_KEY_LENGTH + 1))
    if entry and strip_prefix(entry[2], DEFERRED_PREFIX) then return entry[2] end
    redis.call('ZREM', deferred_key, previous)
  end
end

for i = 6, #ARGV, 3 do
  local id, unhandled_type, order_key = ARGV[i], ARGV[i + 1], ARGV[i + 2]
  local entry = find_pending_entry(key, id, consumer)
  if entry then
    local prefix = #order_key .. ':' .. order_key
    local member = order_key ~= '' and prefix .. to_sort_key(id) .. id
    local owner = member and find_blocking_consumer(prefix, member)
      or unhandled_type ~= '' and DEFERRED_PREFIX .. unhandled_type
    if owner then
      -- First, because it lets ZADD through at `maxmemory`.
      assign_entry(key, id, owner, entry[4])
      if member then redis.call('ZADD', deferred_key, 0, member) end
    else
      held_ids[#held_ids + 1] = id
    end
  end
end
return held_ids

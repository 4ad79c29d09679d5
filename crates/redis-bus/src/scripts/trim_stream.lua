-- Trims the stream towards ARGV[1] entries, keeping every entry that a group has not acknowledged.
-- Returns the length, and the group that prevents further trimming, if any.

local stream, target_length = KEYS[1], tonumber(ARGV[1])
-- Redis 8 counts the garbage of earlier reads towards `maxmemory`, and would collect it only after many more scripts.
if target_length == 0 then collectgarbage() end
local length = redis.call('XLEN', stream)
if length <= target_length then return { length, false } end
local groups = list_groups(stream)
if #groups == 0 then return { length, false } end

local oldest_required_id, blocking_group
for _, info in ipairs(groups) do
  local oldest_pending_id = info.pending > 0 and redis.call('XPENDING', stream, info.name)[2]
  local required_id = oldest_pending_id or find_first_unread_id(stream, info)
  -- After XGROUP SETID, an entry that is unread can be older than those that are pending.
  if info.pending > 0 and to_sort_key(info['last-delivered-id']) < to_sort_key(required_id) then
    required_id = find_first_unread_id(stream, info) or required_id
  end
  if required_id and (not blocking_group or to_sort_key(required_id) < to_sort_key(oldest_required_id)) then
    oldest_required_id, blocking_group = required_id, info.name
  end
end
if not blocking_group then return { length - redis.call('XTRIM', stream, 'MAXLEN', target_length), false } end

-- Whole nodes are deleted without being read. That leaves less than one node to read and count.
length = length - redis.call('XTRIM', stream, 'MINID', '~', oldest_required_id, 'LIMIT', length - target_length)
if length > target_length then
  local oldest_entries = redis.call('XRANGE', stream, '-', oldest_required_id, 'COUNT', length - target_length + 1)
  if #oldest_entries > 1 then
    length = length - redis.call('XTRIM', stream, 'MINID', oldest_entries[#oldest_entries][1])
  end
end
return { length, blocking_group }

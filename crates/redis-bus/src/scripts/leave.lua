-- Releases some of this replica's entries, and removes it once it has none. Takes the maximum number to release
-- from each stream. Returns 1 once the replica is removed.

-- First, so that Redis 6.2 allows XGROUP at `maxmemory`.
refresh_heartbeat()
local has_left = 1
for _, key in ipairs({ replays_key, events_key }) do
  if find_group(key, group) then
    local entries = redis.call('XPENDING', key, group, '-', '+', ARGV[5], consumer)
    for _, entry in ipairs(entries) do
      assign_entry(key, entry[1], RELEASED, entry[4])
    end
    if #entries < tonumber(ARGV[5]) then
      redis.call('XGROUP', 'DELCONSUMER', key, group, consumer)
    else
      has_left = 0
    end
  end
end
if has_left == 1 then redis.call('DEL', heartbeat_key) end
return has_left

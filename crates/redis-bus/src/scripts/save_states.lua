-- Saves the states of entries that this replica holds. Takes the stream, then an id and a state for each entry.

local key, is_heartbeat_fresh = ARGV[5], false
if not find_group(key, group) then return end
for i = 6, #ARGV, 2 do
  if find_pending_entry(key, ARGV[i], consumer) then
    if not is_heartbeat_fresh then
      -- Lets HSET through at `maxmemory`. Not done earlier, because a replica that has left must get no heartbeat.
      refresh_heartbeat()
      is_heartbeat_fresh = true
    end
    redis.call('HSET', states_key, format_message_id(key, ARGV[i]), ARGV[i + 1])
  end
end

-- Deletes the subscriber. Returns 1 if there was one.

-- First, so that Redis 6.2 allows XGROUP at `maxmemory`.
local deleted_count = redis.call('DEL', replays_key, types_key, states_key, deferred_key)
local existed = find_group(events_key, group) and redis.call('XGROUP', 'DESTROY', events_key, group) or 0
if deleted_count + existed > 0 then
  -- Without a tombstone, a running replica would treat the group as lost, and recreate it.
  redis.call('SET', tombstone_key, 1, 'EX', TOMBSTONE_TTL_SECONDS)
end
return existed

-- Adds a replica, and the subscriber if it is new. Takes the start id, then type patterns.
-- Returns every pattern that the subscriber has registered.

-- First, because it is a write that Redis allows at `maxmemory`.
redis.call('DEL', tombstone_key)
ensure_group(events_key, ARGV[5])
ensure_group(replays_key, '0')
redis.call('XGROUP', 'CREATECONSUMER', events_key, group, consumer)
register_types(6)
refresh_heartbeat('joined')
return redis.call('SMEMBERS', types_key)

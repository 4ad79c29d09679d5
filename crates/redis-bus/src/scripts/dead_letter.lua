-- Turns an unacknowledged entry into a dead letter. Takes its stream and id, then the dead letter's fields.

local key, id = ARGV[5], ARGV[6]
if find_group(key, group) and find_pending_entry(key, id) then
  -- Also lets XADD through at `maxmemory`, where an entry that stays pending would prevent trimming.
  refresh_heartbeat()
  -- A script that fails is not rolled back. This no-op fails if XACK is denied, before each retry adds a dead letter.
  redis.call('XACK', key, group, '0-0')
  redis.call('XADD', dead_letters_key, '*', 'subscriber', group, unpack(ARGV, 7))
  redis.call('XACK', key, group, id)
  if key == replays_key then redis.call('XDEL', key, id) end
end
redis.call('HDEL', states_key, format_message_id(key, id))

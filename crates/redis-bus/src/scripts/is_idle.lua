-- Returns 1 if the subscriber has nothing unread or unacknowledged.

if redis.call('EXISTS', tombstone_key) == 1 then return 1 end
for _, key in ipairs({ replays_key, events_key }) do
  -- A missing group is about to be recreated at the beginning.
  local info = find_group(key, group) or { pending = 0, ['last-delivered-id'] = '0-0' }
  if info.pending > 0 or find_first_unread_id(key, info) then return 0 end
end
return 1

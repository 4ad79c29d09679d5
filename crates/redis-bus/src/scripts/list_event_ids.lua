-- Returns the `event_id` of each of the newest ARGV[1] entries that has one. The payloads stay on the server.

local event_ids, range_end = {}, '+'
for _ = 1, tonumber(ARGV[1]) do
  -- One at a time, because the entries may be large.
  local entry = redis.call('XREVRANGE', KEYS[1], range_end, '-', 'COUNT', 1)[1]
  if not entry then break end
  event_ids[#event_ids + 1] = to_map(entry[2]).event_id
  range_end = '(' .. entry[1]
end
return event_ids

-- Moves dead letters to their subscribers' replay streams. Takes the prefix of those streams' keys, then ids.
-- Returns how many it moved. A malformed entry, or one whose subscriber is gone, stays.

local dead_letters_key, replayed_count = KEYS[1], 0
local DEAD_LETTER_FIELDS = { subscriber = true, attempts = true, error = true }
-- A script that fails is not rolled back. This no-op fails if XDEL is denied, before each retry replays an event.
redis.call('XDEL', dead_letters_key, '0-0')
for i = 2, #ARGV do
  local entry = redis.call('XRANGE', dead_letters_key, ARGV[i], ARGV[i])[1]
  local fields = entry and entry[2] or {}
  local dead_letter = to_map(fields)
  local subscriber = dead_letter.subscriber
  if subscriber and dead_letter.event_type and find_group(ARGV[1] .. subscriber, subscriber) then
    local event = {}
    for j = 1, #fields, 2 do
      if not DEAD_LETTER_FIELDS[fields[j]] then
        event[#event + 1] = fields[j]
        event[#event + 1] = fields[j + 1]
      end
    end
    redis.call('XADD', ARGV[1] .. subscriber, '*', unpack(event))
    replayed_count = replayed_count + redis.call('XDEL', dead_letters_key, ARGV[i])
  end
end
return replayed_count

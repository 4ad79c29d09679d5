-- Reads entries that no replica has received. Takes the limit, the order, then the stream.
-- Returns a `Page` with no states.

-- The most entries by which a step can exceed the byte limit. A step of 1 takes 60% more CPU time for small entries.
local MAX_STEP = 4

local key, step = ARGV[8], 1
local is_locked = is_ordered and (is_held_by_other(events_key) or is_held_by_other(replays_key))
while not is_locked and not is_batch_full() do
  local reply = redis.call('XREADGROUP', 'GROUP', group, consumer, 'COUNT', step, 'STREAMS', key, '>')
  if not reply then break end
  local entry_bytes
  for _, entry in ipairs(reply[1][2]) do
    if is_batch_full() then
      -- The next `reclaim_pending` of any replica claims it, before that replica reads a newer entry.
      assign_entry(key, entry[1], RELEASED, 1)
    else
      entry_bytes = add_to_batch(entry)
    end
  end
  step = math.min(MAX_STEP, max_count - #batch, math.ceil((max_bytes - batch_bytes) / entry_bytes))
end
return build_page({})

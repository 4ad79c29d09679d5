-- Reads entries by id, until the limit is reached. Takes the limit, the stream, then the ids. Returns a `Page`.

local key, states = ARGV[7], {}
for i = 8, #ARGV do
  if is_batch_full() then break end
  add_to_batch_by_id(key, ARGV[i])
  states[#batch] = redis.call('HGET', states_key, format_message_id(key, ARGV[i]))
end
return build_page(states)

-- Appends entries atomically, for a user who may not run MULTI. For each entry, takes the number of its field names
-- and values, then those. At `maxmemory` Redis rejects only the first write of a script. Returns the entry ids.

local index, entry_ids = 1, {}
while index <= #ARGV do
  local last_index = index + tonumber(ARGV[index])
  entry_ids[#entry_ids + 1] = redis.call('XADD', KEYS[1], '*', unpack(ARGV, index + 1, last_index))
  index = last_index + 1
end
return entry_ids

-- Collects entries up to the limit in ARGV[5] (entries) and ARGV[6] (bytes). Redis can limit a read only by count, and
-- cannot report the size of an entry without reading it.

local max_count, max_bytes = tonumber(ARGV[5]), tonumber(ARGV[6])
local batch, batch_bytes = {}, 0

-- The first entry is always accepted.
local function is_batch_full()
  return #batch >= max_count or (#batch > 0 and batch_bytes >= max_bytes)
end

-- Adds `{ id, fields }` as one MessagePack string, and returns its size. One string costs the server and the client
-- less than a nested reply. For a deleted entry, `fields` is empty.
local function add_to_batch(entry)
  local packed = cmsgpack.pack(entry)
  batch[#batch + 1] = packed
  batch_bytes = batch_bytes + #packed
  return #packed
end

local function add_to_batch_by_id(key, id)
  add_to_batch(redis.call('XRANGE', key, id, id)[1] or { id, {} })
end

-- The batch as a `Page`.
local function build_page(states)
  return { batch, states, redis.call('SMEMBERS', types_key), redis.call('EXISTS', deferred_key) }
end


-- Comes first in each script that reads streams: queries about streams and their groups.

local function to_map(names_and_values)
  local result = {}
  for i = 1, #names_and_values, 2 do
    result[names_and_values[i]] = names_and_values[i + 1]
  end
  return result
end

-- The rest of `text`, or nil if it does not start with `prefix`.
local function strip_prefix(text, prefix)
  if text:sub(1, #prefix) == prefix then return text:sub(#prefix + 1) end
end

local function get_time_millis()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function query_info(...)
  local rows = {}
  for i, info in ipairs(redis.call('XINFO', ...)) do
    rows[i] = to_map(info)
  end
  return rows
end

-- The stream must exist.
local function list_groups(key)
  return query_info('GROUPS', key)
end

-- The group must exist.
local function list_consumers(key, name)
  return query_info('CONSUMERS', key, name)
end

local function find_group(key, name)
  if redis.call('EXISTS', key) == 0 then return end
  for _, info in ipairs(list_groups(key)) do
    if info.name == name then return info end
  end
end

-- The id of the first entry that the group has not read, if there is one.
local function find_first_unread_id(key, info)
  local entry = redis.call('XRANGE', key, '(' .. info['last-delivered-id'], '+', 'COUNT', 1)[1]
  return entry and entry[1]
end

-- A string that sorts as the id does. Lua's numbers are too narrow for the parts of an id.
local function to_sort_key(id)
  local millis, sequence = id:match('(%d+)-(%d+)')
  return ('0'):rep(20 - #millis) .. millis .. ('0'):rep(20 - #sequence) .. sequence
end


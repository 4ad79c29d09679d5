-- Describes a partitioned bus, unless its key exists. Takes the partitions' streams. Returns the stored partition count.

if redis.call('EXISTS', KEYS[1]) == 0 then
  redis.call('HSET', KEYS[1], 'partitions', #ARGV)
  for index, stream in ipairs(ARGV) do
    redis.call('HSET', KEYS[1], index - 1, stream)
  end
end
return redis.call('HGET', KEYS[1], 'partitions') or redis.error_reply('WRONGTYPE the key holds the wrong kind of value')

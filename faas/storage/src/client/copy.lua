-- COPY, within one database. KEYS: the source and the destination. ARGV: 'replace' or 'keep'.
if KEYS[1] == KEYS[2] then
  return redis.error_reply('ERR source and destination objects are the same')
end
local value = redis.call('DUMP', KEYS[1])
if not value or (ARGV[1] == 'keep' and redis.call('EXISTS', KEYS[2]) == 1) then
  return 0
end
local left_ms = redis.call('PTTL', KEYS[1])
redis.call('RESTORE', KEYS[2], left_ms < 0 and 0 or math.max(left_ms, 1), value, 'REPLACE')
return 1

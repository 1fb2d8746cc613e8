-- The milliseconds until the first of a hash's fields expires, or -1 if none will.
-- KEYS: the hash. ARGV: one field, or nothing for all of them.
local fields = ARGV[1] and ARGV or redis.call('HKEYS', KEYS[1])
local CHUNK, least = 1000, -1
for first = 1, #fields, CHUNK do
  local last = math.min(first + CHUNK - 1, #fields)
  local lifetimes = redis.call('HPTTL', KEYS[1], 'FIELDS', last - first + 1, unpack(fields, first, last))
  for _, left_ms in ipairs(lifetimes) do
    if left_ms >= 0 and (least < 0 or left_ms < least) then
      least = left_ms
    end
  end
end
return least

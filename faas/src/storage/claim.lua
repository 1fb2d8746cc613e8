-- Finds or claims a namespace's database. Returns its number, -1 if none is left, or -2 if the
-- registry cannot be used. ARGV: the namespace, the registry's database, then databases to avoid.
local KEY, VERSION = 'manx:databases', '1'
local namespace, registry = ARGV[1], tonumber(ARGV[2])

local avoided = {}
for index = 2, #ARGV do
  avoided[tonumber(ARGV[index])] = true
end

local function enter(database)
  return not redis.pcall('SELECT', database).err
end

if not enter(registry) then
  return -1
end
if (redis.call('HGET', KEY, 'version') or VERSION) ~= VERSION then
  return -2
end
local known = tonumber(redis.call('HGET', KEY, 'namespace:' .. namespace))
if known then
  return avoided[known] and -2 or known
end
for _, field in ipairs(redis.call('HKEYS', KEY)) do
  avoided[tonumber(string.match(field, '^database:(%d+)$')) or registry] = true
end

-- Scripts cannot read the configuration, so the highest database is found by bisection.
local highest, beyond = registry, 65536
while beyond - highest > 1 do
  local middle = math.floor((highest + beyond) / 2)
  if enter(middle) then
    highest = middle
  else
    beyond = middle
  end
end

for database = highest, 1, -1 do
  if not avoided[database] and enter(database) and redis.call('DBSIZE') == 0 then
    enter(registry)
    redis.call('HSET', KEY, 'version', VERSION,
      'namespace:' .. namespace, database, 'database:' .. database, namespace)
    return database
  end
end
return -1

-- Finds or claims a namespace's database. Returns its number, -1 if none is left, -2 if the
-- registry cannot be used, or -3 if Redis could evict it. ARGV: the namespace, the registry's
-- database, the database that the namespace last had or else '', then databases to avoid.
local KEY, VERSION = 'manx:databases', '1'
local namespace, registry = ARGV[1], tonumber(ARGV[2])

local avoided = { [registry] = true }
for index = 4, #ARGV do
  avoided[tonumber(ARGV[index])] = true
end

local function enter(database)
  return not redis.pcall('SELECT', database).err
end

local function record(database)
  enter(registry)
  redis.call('HSET', KEY, 'version', VERSION,
    'namespace:' .. namespace, database, 'database:' .. database, namespace)
  return database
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
local last = tonumber(ARGV[3])
if last and not avoided[last] then
  return record(last)
end

local memory = redis.pcall('INFO', 'memory')
if type(memory) == 'string' and memory:find('maxmemory_policy:allkeys') and not memory:find('\nmaxmemory:0') then
  return -3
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
    return record(database)
  end
end
return -1

-- ARGV: the registry's database, the cluster's id, and then either an incarnation, for 1 if it may
-- connect, or an epoch and its members' incarnations, each between spaces, to raise the fence.
local key, VERSION = 'manx:fence:' .. ARGV[2], '1'
redis.call('SELECT', ARGV[1])
local version, epoch, members = unpack(redis.call('HMGET', key, 'version', 'epoch', 'members'))
if (version or VERSION) ~= VERSION then
  return redis.error_reply('ERR ' .. key .. ' is from a later version of Manx')
end
local is_newer = tonumber(ARGV[3]) > (tonumber(epoch) or 0)
if ARGV[4] and is_newer then
  redis.call('HSET', key, 'version', VERSION, 'epoch', ARGV[3], 'members', ARGV[4])
end
return (is_newer or string.find(members, ' ' .. ARGV[3] .. ' ', 1, true)) and 1 or 0

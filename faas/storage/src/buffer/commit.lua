-- Applies a speculative stage's writes, if every value that it read is unchanged. Returns 0, or the
-- number of the first read that has changed.
--
-- ARGV: how many reads; each read and its reply, in RESP2; each write; perhaps 0, and the commands
-- that record the commit. A command is its count of words, and then the words.
local function encode(reply)
  if not reply then
    return "$-1\r\n"
  elseif type(reply) == "number" then
    return string.format(":%d\r\n", reply)
  elseif type(reply) == "string" then
    return "$" .. #reply .. "\r\n" .. reply .. "\r\n"
  elseif reply.ok or reply.err then
    return "+" .. (reply.ok or "") .. "\r\n"
  end
  local parts = { "*" .. #reply .. "\r\n" }
  for index, item in ipairs(reply) do
    parts[index + 1] = encode(item)
  end
  return table.concat(parts)
end

local at = 2
local function command()
  local first = at + 1
  at = first + tonumber(ARGV[at])
  return unpack(ARGV, first, at - 1)
end

for number = 1, tonumber(ARGV[1]) do
  if encode(redis.pcall(command())) ~= ARGV[at] then
    return number
  end
  at = at + 1
end
while at <= #ARGV and ARGV[at] ~= "0" do
  redis.call(command())
end
-- An error would be taken to mean that nothing was written.
at = at + 1
while at <= #ARGV do
  redis.pcall(command())
end
return 0

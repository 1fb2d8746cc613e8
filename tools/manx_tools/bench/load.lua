-- Posts a small object to the paths named on the command line, in turn.
local requests = {}
local turn = 0

function init(paths)
   wrk.headers["Content-Type"] = "application/json"
   for index, path in ipairs(paths) do
      requests[index] = wrk.format("POST", path, nil, '{"n":1}')
   end
end

function request()
   turn = turn % #requests + 1
   return requests[turn]
end

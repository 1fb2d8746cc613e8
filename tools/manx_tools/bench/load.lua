-- Posts the object in the file named first on the command line to the paths after it, in turn.
local requests = {}
local turn = 0

function init(words)
   local body = io.open(words[1]):read("*a")
   wrk.headers["Content-Type"] = "application/json"
   for index = 2, #words do
      requests[index - 1] = wrk.format("POST", words[index], nil, body)
   end
end

function request()
   turn = turn % #requests + 1
   return requests[turn]
end

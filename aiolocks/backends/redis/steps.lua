-- Applies the steps, each of which is safe to run twice. Taking and releasing a free lock needs no `queues`.
-- The verbs place, try, renew and withdraw take "<number>:<limit>"; list takes a count, and evict a whole ticket.

local queue, refusal, refusal_if_free
if options ~= '' and not options:find('alone') then
  load_state()
  refusal, refusal_if_free = guards()
end

for i = 1, count do
  local key, gate, verb, argument = KEYS[i], shared and KEYS[count + i], ARGV[VERBS + i], ARGV[VERBS + count + i]
  local hint = quorum and tonumber(ARGV[VERBS + 2 * count + i])
  if verb == 'withdraw' then
    local ticket = argument .. mine
    results[i] = call('ZREM', key, 'd' .. ticket, 'f' .. ticket, 'h' .. ticket, 'w' .. ticket)
    local more = i < count and KEYS[i + 1] == key and ARGV[VERBS + i + 1] == 'withdraw'
    if not more and (gate or call('EXISTS', key) == 1) then
      queue = queue or queues()
      queue.settle(key, gate, hint, true)
    end
  elseif verb == 'place' or verb == 'try' then
    if not state then load_state() end
    local ticket, free = argument .. mine, call('EXISTS', key) == 0
    if free and not gate and not refusal_if_free then
      local given, limit = next_fence(hint), argument:match(':(%d+)')
      call('ZADD', key, format('%d', -given), 'f' .. ticket, limit, 'h' .. ticket, deadline, 'd' .. ticket)
      call('PEXPIREAT', key, deadline)
      results[i] = given
    else
      queue = queue or queues()
      results[i] = queue.place(key, gate, ticket, hint, verb == 'place', free and refusal_if_free or refusal)
    end
  else
    queue = queue or queues()
    results[i] = queue[verb](key, gate, verb == 'renew' and argument .. mine or argument, hint)
  end
end
return reply

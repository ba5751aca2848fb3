-- Each step is safe to run twice. The verbs place, try, renew and withdraw take "<number>:<limit>", and reclaim
-- takes a fence after that. List takes a count; evict and revoke take a whole ticket.

local note, stays -- of the step at hand: the second is the deadline that it asks for, if any

local function expiry()
  return stays and stays > tonumber(deadline) and format('%d', stays) or deadline
end

-- A holder's fence; or a waiter's fence and the ms until it should look again; or GONE.
local function standing(key, ticket, recheck)
  local place = call('ZSCORE', key, 'w' .. ticket)
  if place then return {tonumber(place), recheck} end
  return -(call('ZSCORE', key, 'f' .. ticket) or GONE)
end

local function renew(key, gate, ticket, hint)
  -- Most renewals are of a lone holder, which needs only its trace.
  local held = not gate and note == '' and copied[key] == nil and call('ZSCORE', key, 'f' .. ticket)
  local lone, expires = held and call('ZCOUNT', key, '1e10', '(1e14') == 1, expiry()
  if not lone then mend(key, gate) end
  call('ZADD', key, 'XX', expires, 'd' .. ticket)
  local result = lone and -held or standing(key, ticket, (settle(key, gate)))
  if not lone and result ~= GONE then touch(key, ticket, note) end
  if hint and type(result) == 'number' and result > 0 then -- the fence that the majority chose
    next_fence(nil, hint)
    result = math.max(result, hint)
    call('ZADD', key, format('%d', -result), 'f' .. ticket)
  end
  if lone then call('PEXPIREAT', key, expires) end
  if lone and not alone then trace(key, expires, ticket, result) end
  return result
end

-- A holder's renewal, which takes a lost ticket back if nobody else can have entered.
local function reclaim(key, gate, ticket, hint, claim)
  local result = renew(key, gate, ticket, hint)
  if result ~= GONE or stale or not options:find('reclaims') or has(key, revoked(ticket)) then return result end
  local limit, wanted = size(ticket)
  local later, tightest = taken(key, '(-' .. claim)
  if later + wanted > math.min(limit, tightest) then return GONE end
  if gate and not gate_is_ours(gate) then
    if call('EXISTS', gate) == 1 then return GONE end
    call('HSET', gate, 'aiolocks', '1')
  end
  add(key, ticket, -claim, expiry())
  touch(key, ticket, note)
  settle(key, gate)
  return tonumber(claim)
end

local alerted = {} -- by key: its waiters have been told to look again
local function withdraw(key, ticket)
  local before = stays and has(key, ticket)
  if not before then return remove(key, ticket) and 1 or remove(key, revoked(ticket)) and REVOKED or GONE end
  call('ZADD', key, format('%d', stays), 'd' .. ticket)
  touch(key, ticket, note)
  if stays < tonumber(before) and not alerted[key] then
    alerted[key] = true
    for _, waiter in ipairs(tickets(key, '1e14', '+inf')) do tell(waiter, LOOK) end
  end
  return 1
end

local function place(key, gate, ticket, hint, patient)
  if has(key, ticket) then return renew(key, gate, ticket) end
  local before, given = not quorum and blocked[key], hint or next_fence()
  if before and not patient then return BUSY end
  local ahead = before and before[1] or call('ZRANGE', key, '-1', '-1')[1] -- the last waiter, if there is one
  add(key, ticket, given, expiry())
  touch(key, ticket, note)
  local result = before and {given, before[2]} or standing(key, ticket, (settle(key, gate, hint)))
  if type(result) == 'number' then return result end
  if not patient then
    remove(key, ticket)
    settle(key, gate)
    return BUSY
  end
  blocked[key], stands[ticket] = {'w' .. ticket, result[2]}, format('%s %d', expiry(), given)
  ahead = ahead and (ahead:sub(1, 1) == 'w' and ahead:sub(2) or first(key, '-inf', '(0')) -- else the last holder
  if ahead then
    local number, whose = identify(ahead)
    result[3] = whose == owner and tonumber(number) or nil
  end
  return result
end

-- The steps that concern no ticket of the caller's.
local function ask(key, gate, verb, argument)
  if verb == 'revoke' then
    revoke(key, argument)
  elseif verb == 'evict' then
    if remove(key, argument) then tell(argument, GONE) else remove(key, revoked(argument)) end
  end
  if verb ~= 'list' then return 0 end
  -- A list: whether another library holds it, the time, and then for each ticket its id, its fence and its note.
  local found = {select(2, settle(key, gate)) and 1 or 0, clock}
  for _, members in ipairs({range(key, '(0', '-inf', argument, true), range(key, '1e14', '+inf', argument)}) do
    for i = 1, #members, 2 do
      local ticket = members[i]:sub(2)
      local stored = alone and '' or note_of(call('HMGET', home, ticket)[1])
      found[#found + 1] = {ticket, math.abs(members[i + 1]), stored}
    end
  end
  return found
end

local last_given, last_removal = fence, {} -- the second by key. A batch has no other steps among its removals
for _, i in ipairs(rest or {}) do
  local verb = ARGV[STEPS + 2 * i]
  if verb == 'withdraw' or verb == 'evict' or verb == 'revoke' then last_removal[KEYS[i]] = i end
end
for _, i in ipairs(rest or {}) do
  local key, gate, verb, argument = KEYS[i], shared and KEYS[count + i], ARGV[STEPS + 2 * i], ARGV[STEPS + 2 * i + 1]
  local hint = quorum and tonumber(ARGV[STEPS + 2 * count + i + 1])
  local id, claim = argument:match('^(%S+) ?(%d*)')
  local ticket = id .. mine
  note = ''
  if detailed then
    local at = #ARGV - 3 * (count - i + 1)
    ticket, note, stays = id .. ':' .. owner .. ':' .. ARGV[at], ARGV[at + 1], ARGV[at + 2] ~= '0' and now + ARGV[at + 2]
  end
  local renews = verb == 'renew' or verb == 'reclaim'
  if not renews then mend(key, gate, (results[i] or 0) > 0) end
  if verb == 'withdraw' then
    if (results[i] or 0) == 0 then results[i] = withdraw(key, ticket) elseif not alone then call('HDEL', home, ticket) end
  elseif verb == 'place' or verb == 'try' then
    results[i] = stale and AGAIN or place(key, gate, ticket, hint, verb == 'place')
  elseif renews then
    results[i] = (verb == 'renew' and renew or reclaim)(key, gate, ticket, hint, claim)
  else
    results[i] = ask(key, gate, verb, argument)
  end
  if i == last_removal[key] then settle(key, gate, hint, true) end
end
if not alone then
  for key, last in pairs(ends) do keep(key, last) end
  if fence > last_given then call('HSET', home, 'fence', format('%d', fence)) end
end

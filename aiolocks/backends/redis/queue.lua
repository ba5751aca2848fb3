-- A name's queue is one sorted set, so that expiry, eviction and a slot move each take it whole. A ticket
-- is "<number>:<limit>:<owner>:<label>", and its members lie in four ranges of scores:
--
--   f<ticket>  -fence     holders   below 0
--   h<ticket>  limit      holders   1 to 1e10
--   d<ticket>  deadline   all       1e10 to 1e14, in ms
--   w<ticket>  fence      waiters   from 1e14; this is their order
--
-- Redis builds a script's functions anew on every call, so these are built only when needed.

local function queues()
  local FOREIGN_POLL = 20 -- ms
  local blocked = {} -- by key: the last ticket of this batch that had to queue, and its result
  if not clock then read_clock() end
  local moment = format('%d', now)

  -- When shared, holders also keep the gate: a hash under the plain name, as Redisson's lock is.
  local function gate_is_ours(gate)
    return redis.pcall('HEXISTS', gate, 'aiolocks') == 1
  end

  local function tell(ticket, given)
    local number, whose = ticket:match('^(%d+):%d+:([^:]+)')
    if whose == owner then
      admitted[#admitted + 1] = tonumber(number)
      admitted[#admitted + 1] = given
    else
      redis.pcall('SPUBLISH', home .. ':' .. whose, format('%s %d', number, given))
    end
  end

  local function remove(key, ticket)
    return call('ZREM', key, 'd' .. ticket, 'f' .. ticket, 'h' .. ticket, 'w' .. ticket) > 0
  end

  local function first(key, low, high)
    local found = call('ZRANGE', key, low, high, 'BYSCORE', 'LIMIT', '0', '1', 'WITHSCORES')
    return found[1], tonumber(found[2])
  end

  -- The grant rule: the first waiter enters while the holders are fewer than its limit and all theirs.
  local function admit(key, proposal)
    local holder, tightest = first(key, '1', '1e10')
    if tightest == 1 then return end
    local holders = holder and call('ZCOUNT', key, '1', '1e10') or 0
    tightest = tightest or math.huge
    while holders < tightest do
      local member, place = first(key, '1e14', '+inf')
      if not member then return end
      local ticket = member:sub(2)
      local limit = ticket:match(':(%d+)')
      tightest = math.min(tightest, tonumber(limit))
      if holders >= tightest then return end
      local given = quorum and next_fence(proposal) or place
      call('ZADD', key, format('%d', -given), 'f' .. ticket, limit, 'h' .. ticket)
      call('ZREM', key, member)
      tell(ticket, given)
      holders = holders + 1
    end
  end

  -- Drops the dead, admits whom it can, and lets the keys expire with the last deadline.
  -- Returns the ms until a waiter's way may clear unannounced, and whether another library holds the gate.
  local function settle(key, gate, proposal, vacated)
    blocked[key] = nil
    local soonest = select(2, first(key, '1e10', '(1e14'))
    if soonest and soonest <= now then
      for _, member in ipairs(call('ZRANGE', key, '1e10', moment, 'BYSCORE')) do remove(key, member:sub(2)) end
      soonest = select(2, first(key, '1e10', '(1e14'))
    end
    local foreign = false
    if gate and not gate_is_ours(gate) then
      for _, member in ipairs(call('ZRANGE', key, '1', '1e10', 'BYSCORE')) do
        if remove(key, member:sub(2)) then tell(member:sub(2), GONE) end
        vacated = true
      end
      foreign = call('EXISTS', gate) == 1
      local waiter = foreign and vacated and first(key, '1e14', '+inf')
      if waiter then tell(waiter:sub(2), GONE) end -- so that it looks, and starts to poll
    end
    local last = soonest and call('ZRANGE', key, '(1e14', '1e10', 'BYSCORE', 'REV', 'LIMIT', '0', '1', 'WITHSCORES')[2]
    if last then
      last = format('%d', last)
      call('PEXPIREAT', key, last)
      if gate and not foreign then
        call('HSET', gate, 'aiolocks', '1')
        call('PEXPIREAT', gate, last)
      end
      if not foreign then admit(key, proposal) end
    elseif gate and gate_is_ours(gate) then
      call('DEL', gate)
      local channel = 'redisson_lock__channel:' .. (gate:find('{', 1, true) and gate or '{' .. gate .. '}')
      redis.pcall('PUBLISH', channel, '0')
      redis.pcall('SPUBLISH', channel, '0')
    end
    return foreign and FOREIGN_POLL or (soonest or now) - now, foreign
  end

  -- A holder's fence; or a waiter's fence and the ms until it should look again; or GONE.
  local function standing(key, ticket, recheck)
    local place = call('ZSCORE', key, 'w' .. ticket)
    if place then return {tonumber(place), recheck} end
    return -(call('ZSCORE', key, 'f' .. ticket) or GONE)
  end

  local function renew(key, gate, ticket, hint)
    local held = not gate and call('ZSCORE', key, 'f' .. ticket)
    call('ZADD', key, 'XX', deadline, 'd' .. ticket)
    if held then call('PEXPIREAT', key, deadline, 'GT') end
    local result = held and -held or standing(key, ticket, (settle(key, gate)))
    if hint and type(result) == 'number' and result > 0 then -- the fence that the majority chose
      next_fence(nil, hint)
      result = math.max(result, hint)
      call('ZADD', key, format('%d', -result), 'f' .. ticket)
    end
    return result
  end

  local function place(key, gate, ticket, hint, patient, refusal)
    if call('ZSCORE', key, 'd' .. ticket) then return renew(key, gate, ticket) end
    if refusal then return refusal end
    local before, given = not quorum and blocked[key], hint or next_fence()
    if before and not patient then return BUSY end
    local ahead = before and before[1] or call('ZRANGE', key, '-1', '-1')[1] -- the last waiter, if there is one
    call('ZADD', key, deadline, 'd' .. ticket, format('%d', given), 'w' .. ticket)
    local result = before and {given, before[2]} or standing(key, ticket, (settle(key, gate, hint)))
    if type(result) == 'number' then return result end
    if not patient then
      remove(key, ticket)
      settle(key, gate)
      return BUSY
    end
    blocked[key] = {'w' .. ticket, result[2]}
    if ahead and ahead:sub(1, 1) ~= 'w' then ahead = first(key, '-inf', '(0') end -- else the last holder
    if ahead and ahead:sub(-#mine) == mine then result[3] = tonumber(ahead:match('%d+')) end
    return result
  end

  local function list(key, gate, most)
    return {
      select(2, settle(key, gate)) and 1 or 0,
      clock,
      call('ZRANGE', key, '(0', '-inf', 'BYSCORE', 'REV', 'LIMIT', '0', most, 'WITHSCORES'),
      call('ZRANGE', key, '1e14', '+inf', 'BYSCORE', 'LIMIT', '0', most, 'WITHSCORES'),
    }
  end

  local function evict(key, gate, ticket)
    if remove(key, ticket) then tell(ticket, GONE) end
    return settle(key, gate)
  end

  return {settle = settle, place = place, renew = renew, list = list, evict = evict}
end

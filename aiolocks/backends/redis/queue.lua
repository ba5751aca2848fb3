#!lua flags=allow-oom
-- Applies one client's batch of steps. Every step is safe to run twice.
--
-- A name is one sorted set, so that expiry, eviction and a slot move each take it whole. A ticket
-- is "<number>:<limit>:<owner>:<label>", and its members lie in four ranges of scores:
--
--   f<ticket>  -fence     holders   below 0
--   h<ticket>  limit      holders   1 to 1e10
--   d<ticket>  deadline   all       1e10 to 1e14, in ms
--   w<ticket>  fence      waiters   from 1e14; this is their order
--
-- The state is one hash that outlives the names: the last fence, and what the guards remember.
--
-- KEYS: a queue for each step; if shared, a gate for each step; then the state, unless alone.
-- ARGV: serial, count, flags, state key, ":<owner>:<label>", owner, lease, generation, opening time;
--       then the steps; then, in a quorum, a hint for each.
-- Steps: p place, t try, r renew, w withdraw, each before "<number>:<limit>"; l list; e evict.
-- Flags: s shared with other libraries, q one of Redlock's quorum, a alone (without the state),
--        r the caller has reconnected, t it has held before, and to run the guards, i with INFO or
--        b blind.
--
-- Redis builds a script's functions anew on every call. So those for guards and for queues are in
-- two sections, built only when needed: taking and releasing a free lock needs neither.

local call, format = redis.call, string.format
local count, flags, home, mine = tonumber(ARGV[2]), ARGV[3], ARGV[4], ARGV[5]
local STEPS, GONE, BUSY, LATER, EVICTING = 9, 0, -1, -2, -3
local shared = flags ~= '' and flags:find('s')
local reply = {tonumber(ARGV[1]), {}, {}} -- the serial; a result for each step; the caller's own admissions

local clock, now, deadline, state, fence, reserved

local function read_clock()
  local time = call('TIME')
  clock = time[1] * 1000000 + time[2]
  now = (clock - clock % 1000) / 1000
  deadline = format('%d', now + ARGV[7])
end

-- Above all earlier fences, and by the clock above those of before an empty restart. In a quorum,
-- it takes the caller's proposal if that is as good, so that the servers agree with no second round.
-- A batch writes the counter once, ahead of its need.
local function next_fence(proposal, least)
  reserved = reserved or tonumber(state[1]) or 0
  local lowest = (fence or reserved) + 1
  local fits = proposal and proposal >= lowest and math.abs(proposal - clock) < 250000
  fence = fits and proposal or math.max(lowest, clock, least or 0)
  if fence > reserved then
    reserved = fence + count - 1
    call('HSET', home, 'fence', format('%d', reserved))
  end
  return fence
end

-- Returns what a new ticket is told instead of being placed: on any name, and on a free one.
local function guards()
  local owner, lease = ARGV[6], tonumber(ARGV[7])

  -- A request on a dropped connection can still arrive. The first batch on the next one shuts it out.
  if flags:find('r') then
    local fields = call('HGETALL', home)
    for i = 1, #fields, 2 do
      local ends = fields[i + 1]:match('^%d+ (%d+)$')
      if ends and tonumber(ends) < now then call('HDEL', home, fields[i]) end
    end
    if (tonumber((state[2] or ''):match('%d+')) or 0) < tonumber(ARGV[8]) then
      call('HSET', home, owner, format('%d %d', ARGV[8], now + lease + 120000))
    end
  end

  -- After an empty restart, holders need a moment to reconnect and hear. Without INFO, the only
  -- sign of one is that the state has gone.
  local opens = tonumber(ARGV[9])
  if flags:find('b') then
    local born = call('HMGET', home, 'born')[1]
    if not born then
      born = state[1] and '0' or format('%d', now)
      call('HSET', home, 'born', born)
    end
    opens = born + 1200
  end
  local early = now < opens and LATER
  if not flags:find('i') then return early, early end

  local report = call('INFO', 'memory', 'stats', 'replication')
  local function info(field)
    return report:match('^[^\r]*', select(2, report:find('\n' .. field .. ':', 1, true)) + 1)
  end
  -- The client trusts a grant only while these are what it knows: the replicas online, the
  -- replicas that have ever joined, and the policy if the server may evict.
  local online = info('connected_slaves') == '0' and 0 or select(2, report:gsub('state=online', ''))
  local policy, evicted = info('maxmemory_policy'), info('evicted_keys')
  local evicts = evicted ~= '0' or (policy ~= 'noeviction' and info('maxmemory') ~= '0')
  reply[4] = format('%d %d %s', online, info('sync_full') + info('sync_partial_ok'), evicts and policy or '')
  if early or evicted == '0' then return early, early end

  -- A missing queue may have been evicted under its holder. So no new queue starts until a lease
  -- after an eviction was last seen: the longest lease among the channels, which cannot be evicted.
  local last = call('HMGET', home, 'evicted', 'evicted_at')
  local seen = last[1] == evicted and tonumber(last[2]) or now
  if now - seen > 3600000 then return end
  local others = flags:find('t')
  for _, channel in ipairs(call('PUBSUB', 'SHARDCHANNELS', home .. ':*')) do
    lease = math.max(lease, tonumber(channel:match('%-(%d+)$')) or 0)
    others = others or channel ~= home .. ':' .. owner
  end
  if not state[1] and not last[1] then -- a first use, unless the state itself was evicted
    local roomy = tonumber(info('used_memory')) < 0.9 * info('maxmemory') or info('maxmemory') == '0'
    if not policy:find('^allkeys') or (roomy and not others) then seen = 0 end
  end
  if last[1] ~= evicted then call('HSET', home, 'evicted', evicted, 'evicted_at', format('%d', seen)) end
  return false, now < seen + lease and EVICTING
end

local function queues()
  local FOREIGN_POLL = 20 -- ms
  local owner, quorum, admitted = ARGV[6], flags:find('q'), reply[3]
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

  return {settle = settle, place = place, r = renew, l = list, e = evict}
end

local function load_state()
  if not clock then read_clock() end
  state = call('HMGET', home, 'fence', ARGV[6])
  if state[2] and tonumber(state[2]:match('%d+')) > tonumber(ARGV[8]) then
    error(redis.error_reply('TRYAGAIN this batch is from a dropped connection'))
  end
end

local quorum, queue, refusal, refusal_if_free
if flags ~= '' and not flags:find('a') then
  load_state()
  quorum = flags:find('q')
  refusal, refusal_if_free = guards()
end

local results = reply[2]
for i = 1, count do
  local key, gate, step = KEYS[i], shared and KEYS[count + i], ARGV[STEPS + i]
  local verb, rest = step:sub(1, 1), step:sub(2)
  local hint = quorum and tonumber(ARGV[STEPS + count + i])
  if verb == 'w' then
    local ticket = rest .. mine
    results[i] = call('ZREM', key, 'd' .. ticket, 'f' .. ticket, 'h' .. ticket, 'w' .. ticket)
    local more = i < count and KEYS[i + 1] == key and ARGV[STEPS + i + 1]:sub(1, 1) == 'w'
    if not more and (gate or call('EXISTS', key) == 1) then
      queue = queue or queues()
      queue.settle(key, gate, hint, true)
    end
  elseif verb == 'p' or verb == 't' then
    if not state then load_state() end
    local ticket, free = rest .. mine, call('EXISTS', key) == 0
    if free and not gate and not refusal_if_free then
      local given = next_fence(hint)
      call('ZADD', key, format('%d', -given), 'f' .. ticket, rest:match(':(%d+)'), 'h' .. ticket, deadline, 'd' .. ticket)
      call('PEXPIREAT', key, deadline)
      results[i] = given
    else
      queue = queue or queues()
      results[i] = queue.place(key, gate, ticket, hint, verb == 'p', free and refusal_if_free or refusal)
    end
  else
    queue = queue or queues()
    results[i] = queue[verb](key, gate, verb == 'r' and rest .. mine or rest, hint)
  end
end
return reply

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
-- KEYS: a queue for each step; if shared, a gate for each step; then the state, unless "alone".
-- ARGV: as named below; a step for each queue; if "quorum", a hint for each step.
-- Steps: p place, t try, r renew, w withdraw, l list, e evict.
-- Flags: s shared with other libraries, q one of Redlock's quorum, a alone (without the state),
-- b blind (without INFO), p some step places, t the caller has held before, r it has reconnected.

local call = redis.call
local serial, count, home, owner, label = ARGV[1], tonumber(ARGV[2]), ARGV[3], ARGV[4], ARGV[5]
local lease, generation, opens, flags = tonumber(ARGV[6]), tonumber(ARGV[7]), tonumber(ARGV[8]), ARGV[9]
local STEPS = 9
local shared, quorum = flags:find('s', 1, true), flags:find('q', 1, true)
local alone, blind = flags:find('a', 1, true), flags:find('b', 1, true)

local GONE, BUSY, LATER, EVICTING = 0, -1, -2, -3
local GRACE, FOREIGN_POLL = 1200, 20 -- ms

local function int(number)
  return string.format('%d', number)
end

local time = call('TIME')
local clock = time[1] * 1000000 + time[2]
local now = math.floor(clock / 1000)
local deadline = int(now + lease)
local mine = ':' .. owner .. ':' .. label
local admitted = {} -- number, fence, number, fence...: the caller's own, which need no push

-- The state is a hash that outlives the names: the last fence, and what the guards below remember.

local state
local function load_state()
  state = state or call('HMGET', home, 'fence', owner, 'born', 'evicted', 'evicted_at')
  return state
end

local fence, reserved
local function raise_fence(least)
  reserved = reserved or tonumber(load_state()[1]) or 0
  fence = math.max(fence or reserved + 1, clock, least)
  if fence > reserved then
    reserved = fence + count
    call('HSET', home, 'fence', int(reserved))
  end
  return fence
end

local function next_fence()
  return raise_fence(fence and fence + 1 or 0)
end

-- A request on a dropped connection can still arrive. The first batch on the next one shuts it out.
local function shut_out_older_batches()
  local fields = call('HGETALL', home)
  for i = 1, #fields, 2 do
    local ends = fields[i + 1]:match('^%d+ (%d+)$')
    if ends and tonumber(ends) < now then call('HDEL', home, fields[i]) end
  end
  call('HSET', home, owner, int(generation) .. ' ' .. int(now + lease + 120000))
end

local report
local function stat(field)
  report = report or call('INFO', 'stats', 'replication')
  local _, last = report:find(field, 1, true)
  return report:match('^%d+', last + 1)
end

-- After an empty restart, holders need a moment to reconnect and hear. Without INFO, the only
-- sign of one is that the state has gone.
local function too_early()
  if blind and not load_state()[3] then
    state[3] = state[1] and '0' or int(now)
    call('HSET', home, 'born', state[3])
  end
  return now < opens or (blind and now < state[3] + GRACE)
end

-- A missing queue may have been evicted under its holder. So no new queue starts until a lease
-- after an eviction was last seen: the longest lease among the channels, which cannot be evicted.
local policy
local function evicting()
  if policy ~= nil then return policy end
  policy = false
  local evicted = not blind and stat('\nevicted_keys:')
  if not evicted or evicted == '0' then return false end
  local seen = load_state()[4] == evicted and tonumber(state[5]) or now
  if now - seen > 3600000 then return false end
  local longest, others = lease, flags:find('t', 1, true)
  for _, channel in ipairs(call('PUBSUB', 'SHARDCHANNELS', home .. ':*')) do
    longest = math.max(longest, tonumber(channel:match('%-(%d+)$')) or 0)
    others = others or channel ~= home .. ':' .. owner
  end
  local memory = call('INFO', 'memory')
  local name = memory:match('maxmemory_policy:([%w-]+)')
  if not state[1] and not state[4] then -- a first use, unless the state itself was evicted
    local roomy = tonumber(memory:match('used_memory:(%d+)')) < 0.9 * memory:match('\nmaxmemory:(%d+)')
    if not name:find('^allkeys') or (roomy and not others) then seen = 0 end
  end
  if state[4] ~= evicted then call('HSET', home, 'evicted', evicted, 'evicted_at', int(seen)) end
  policy = now < seen + longest and name
  return policy
end

-- When shared, holders also keep the gate: a hash under the plain name, as Redisson's lock is.

local function gate_is_ours(gate)
  return redis.pcall('HEXISTS', gate, 'aiolocks') == 1
end

local function open_gate(gate)
  call('DEL', gate)
  local channel = 'redisson_lock__channel:' .. (gate:find('{', 1, true) and gate or '{' .. gate .. '}')
  redis.pcall('PUBLISH', channel, '0')
  redis.pcall('SPUBLISH', channel, '0')
end

-- Queues

local function remove(key, ticket)
  return call('ZREM', key, 'd' .. ticket, 'f' .. ticket, 'h' .. ticket, 'w' .. ticket) > 0
end

local function tell(ticket, given)
  local number, whose = ticket:match('^(%d+):%d+:([^:]+)')
  if whose == owner then
    admitted[#admitted + 1] = tonumber(number)
    admitted[#admitted + 1] = given
  else
    redis.pcall('SPUBLISH', home .. ':' .. whose, number .. ' ' .. int(given))
  end
end

local function evict(key, ticket)
  if remove(key, ticket) then tell(ticket, GONE) end
end

local function first(key, low, high)
  local found = call('ZRANGE', key, low, high, 'BYSCORE', 'LIMIT', '0', '1', 'WITHSCORES')
  return found[1], tonumber(found[2])
end

-- The grant rule: the first waiter enters while the holders are fewer than its limit and all theirs.
local function admit(key)
  local member, place = first(key, '1e14', '+inf')
  if not member then return end
  local holders = call('ZCOUNT', key, '1', '1e10')
  local tightest = holders > 0 and select(2, first(key, '1', '1e10')) or math.huge
  while member do
    local ticket = member:sub(2)
    local limit = ticket:match(':(%d+)')
    tightest = math.min(tightest, tonumber(limit))
    if holders >= tightest then return end
    local given = quorum and next_fence() or place
    call('ZADD', key, int(-given), 'f' .. ticket, limit, 'h' .. ticket)
    call('ZREM', key, member)
    tell(ticket, given)
    holders = holders + 1
    if holders >= tightest then return end
    member, place = first(key, '1e14', '+inf')
  end
end

-- Drops the dead, admits whom it can, and lets the keys expire with the last deadline.
-- Returns whether another library holds the gate.
local function settle(key, gate)
  for _, member in ipairs(call('ZRANGE', key, '1e10', int(now), 'BYSCORE')) do
    remove(key, member:sub(2))
  end
  local foreign = false
  if gate and not gate_is_ours(gate) then
    for _, member in ipairs(call('ZRANGE', key, '1', '1e10', 'BYSCORE')) do
      evict(key, member:sub(2))
    end
    foreign = call('EXISTS', gate) == 1
  end
  local last = call('ZRANGE', key, '(1e14', '1e10', 'BYSCORE', 'REV', 'LIMIT', '0', '1', 'WITHSCORES')[2]
  if last then
    last = int(tonumber(last))
    call('PEXPIREAT', key, last)
    if gate and not foreign then
      call('HSET', gate, 'aiolocks', '1')
      call('PEXPIREAT', gate, last)
    end
    if not foreign then admit(key) end
  elseif gate and gate_is_ours(gate) then
    open_gate(gate)
  end
  return foreign
end

-- A holder's fence; or a waiter's fence and the ms until its way may clear unannounced; or GONE.
local function standing(key, ticket, foreign)
  local held = call('ZSCORE', key, 'f' .. ticket)
  if held then return -held end
  local place = call('ZSCORE', key, 'w' .. ticket)
  if not place then return GONE end
  return {tonumber(place), foreign and FOREIGN_POLL or select(2, first(key, '1e10', '(1e14')) - now}
end

-- Steps

local function renew(key, gate, ticket, hint)
  local held = not gate and call('ZSCORE', key, 'f' .. ticket)
  call('ZADD', key, 'XX', deadline, 'd' .. ticket)
  local result = held and -held
  if held then
    call('PEXPIREAT', key, deadline, 'GT')
  else
    result = standing(key, ticket, settle(key, gate))
  end
  if hint and type(result) == 'number' and result ~= GONE then -- the fence that the majority chose
    raise_fence(hint)
    result = math.max(result, hint)
    call('ZADD', key, int(-result), 'f' .. ticket)
  end
  return result
end

local function place(key, gate, ticket, hint, patient)
  local fresh = call('EXISTS', key) == 0
  if not fresh and call('ZSCORE', key, 'd' .. ticket) then return renew(key, gate, ticket) end
  if too_early() then return LATER end
  if fresh and evicting() then return EVICTING end
  if fresh and not gate then
    local given = next_fence()
    call('ZADD', key, int(-given), 'f' .. ticket, ticket:match(':(%d+)'), 'h' .. ticket, deadline, 'd' .. ticket)
    call('PEXPIREAT', key, deadline)
    return given
  end
  local ahead = call('ZRANGE', key, '-1', '-1')[1] -- the last waiter, if there is one
  call('ZADD', key, deadline, 'd' .. ticket, int(hint or next_fence()), 'w' .. ticket)
  local result = standing(key, ticket, settle(key, gate))
  if type(result) == 'number' then return result end
  if not patient then
    remove(key, ticket)
    settle(key, gate)
    return BUSY
  end
  if ahead and ahead:sub(1, 1) ~= 'w' then ahead = first(key, '-inf', '(0') end -- else the last holder
  if ahead and ahead:sub(-#mine) == mine then result[3] = tonumber(ahead:match('%d+')) end
  return result
end

local function withdraw(key, gate, ticket)
  local found = remove(key, ticket)
  if gate or call('EXISTS', key) == 1 then settle(key, gate) end
  return found and 1 or GONE
end

local function list(key, gate, most)
  local foreign = settle(key, gate)
  return {
    foreign and 1 or 0,
    clock,
    call('ZRANGE', key, '(0', '-inf', 'BYSCORE', 'REV', 'LIMIT', '0', most, 'WITHSCORES'),
    call('ZRANGE', key, '1e14', '+inf', 'BYSCORE', 'LIMIT', '0', most, 'WITHSCORES'),
  }
end

if not alone then
  if flags:find('p', 1, true) and tonumber((load_state()[2] or '0'):match('%d+')) > generation then
    return redis.error_reply('STALE this batch is from a dropped connection')
  end
  if flags:find('r', 1, true) then shut_out_older_batches() end
end

local results, vouches = {}, false
for i = 1, count do
  local key, gate, step = KEYS[i], shared and KEYS[count + i], ARGV[STEPS + i]
  local hint = quorum and tonumber(ARGV[STEPS + count + i])
  local verb, rest = step:sub(1, 1), step:sub(2)
  if verb == 'w' then
    results[i] = withdraw(key, gate, rest .. mine)
  elseif verb == 'p' or verb == 't' then
    results[i], vouches = place(key, gate, rest .. mine, hint, verb == 'p'), true
  elseif verb == 'r' then
    results[i], vouches = renew(key, gate, rest .. mine, hint), true
  elseif verb == 'l' then
    results[i] = list(key, gate, rest)
  else
    evict(key, rest)
    results[i] = settle(key, gate) and 0 or 1
  end
end

-- The client must know of every replica before it trusts a grant: how many are online, and how
-- many have ever joined.
local replication = ''
if vouches and not blind then
  local online = stat('\nconnected_slaves:') == '0' and 0 or select(2, report:gsub('state=online', ''))
  replication = int(online) .. ' ' .. int(stat('\nsync_full:') + stat('\nsync_partial_ok:'))
end
return {tonumber(serial), results, admitted, replication, policy or ''}

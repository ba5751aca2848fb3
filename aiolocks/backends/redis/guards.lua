-- What must be so before a ticket is placed. Options:
--   in_doubt    a batch on the caller's last connection went unanswered
--   info        look at INFO; `blind` says that it is denied
--   opens=<ms>  the server's time before which it places nothing, since it has just started
--   has_held    the caller has held a lock here, so this is no first use

local function load_state()
  if not clock then read_clock() end
  state = call('HMGET', home, 'fence', owner)
  if state[2] and tonumber(state[2]:match('%d+')) > tonumber(epoch) then
    error(redis.error_reply('TRYAGAIN this batch is from a dropped connection'))
  end
end

-- Returns what a new ticket is told instead of being placed: on any name, and on a free one.
local function guards()
  local lease = tonumber(lease)

  -- A request on a dropped connection can still arrive. The first batch on the next one shuts it out.
  if options:find('in_doubt') then
    local fields = call('HGETALL', home)
    for i = 1, #fields, 2 do
      local ends = fields[i + 1]:match('^%d+ (%d+)$')
      if ends and tonumber(ends) < now then call('HDEL', home, fields[i]) end
    end
    if (tonumber((state[2] or ''):match('%d+')) or 0) < tonumber(epoch) then
      call('HSET', home, owner, format('%d %d', epoch, now + lease + 120000))
    end
  end

  -- After an empty restart, holders need a moment to reconnect and hear. Without INFO, the only
  -- sign of one is that the state has gone.
  local opens = tonumber(options:match('opens=(%d+)')) or 0
  if options:find('blind') then
    local born = call('HMGET', home, 'born')[1]
    if not born then
      born = state[1] and '0' or format('%d', now)
      call('HSET', home, 'born', born)
    end
    opens = born + 1200
  end
  local early = now < opens and DEFERRED
  if not options:find('info') then return early, early end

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
  local others = options:find('has_held')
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

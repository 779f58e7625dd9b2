-- The operations of `RecordStore` that must run several commands atomically. ARGV[1] is the procedure's name, and the
-- rest of ARGV are its arguments.
local procedures = {}

local function format_integer(number) return string.format('%d', number) end

-- The KEYS of a collection's procedures are:
-- - 1, meta: a hash with the store's 'revision', 'epoch' and 'format'.
-- - 2, documents: a hash from id to JSON body.
-- - 3, revisions: a sorted set of ids, scored by the revision of their last write.
-- - 4, expiries: a sorted set of ids, scored by expiry.
-- - 5, inbox: a list of alternating ids and bodies, from a committed import.
local function write_document(id, body)
  local revision = redis.call('HINCRBY', KEYS[1], 'revision', 1)
  redis.call('HSET', KEYS[2], id, body)
  redis.call('ZADD', KEYS[3], format_integer(revision), id)
end

function procedures.get(id)
  local body = redis.call('HGET', KEYS[2], id)
  return body and { redis.call('ZSCORE', KEYS[3], id), body }
end

-- `expected` is 'any', 'absent' or a revision.
-- Returns nil if the inbox must be drained first, because it may hold `id`.
function procedures.put(id, body, expires, expected)
  if expected == 'absent' and redis.call('EXISTS', KEYS[5]) == 1 then return nil end
  if expected ~= 'any' and expected ~= (redis.call('ZSCORE', KEYS[3], id) or 'absent') then return 0 end
  write_document(id, body)
  if expires == '' then redis.call('ZREM', KEYS[4], id) else redis.call('ZADD', KEYS[4], expires, id) end
  return 1
end

function procedures.remove_expired(now)
  local ids = redis.call('ZRANGEBYSCORE', KEYS[4], '-inf', now, 'LIMIT', 0, 1000)
  if #ids > 0 then
    redis.call('HDEL', KEYS[2], unpack(ids))
    redis.call('ZREM', KEYS[3], unpack(ids))
    redis.call('ZREM', KEYS[4], unpack(ids))
  end
  return #ids
end

-- An import is too large for one script call, so it has three steps. `stage` appends to the list KEYS[6], which expires
-- if the importer crashes. `commit` atomically renames that list to the inbox. Then any instance can call `drain_inbox`
-- to move the documents into the collection, 1,000 at a time.
function procedures.stage(...)
  redis.call('RPUSH', KEYS[6], ...)
  redis.call('EXPIRE', KEYS[6], 600)
end

-- Returns 0 if the inbox still holds another import.
function procedures.commit(expected_length)
  if redis.call('LLEN', KEYS[6]) ~= tonumber(expected_length) then
    return redis.error_reply('ERR part of the import was lost')
  end
  if redis.call('RENAMENX', KEYS[6], KEYS[5]) == 0 then return 0 end
  return redis.call('PERSIST', KEYS[5])
end

-- Like `stage`, but returns the first id that is already stored instead of staging anything.
function procedures.stage_new(...)
  local items = { ... }
  for index = 1, #items, 2 do
    if redis.call('HEXISTS', KEYS[2], items[index]) == 1 then return items[index] end
  end
  procedures.stage(...)
end

-- Commits only if no key has been written after `revision`. Returns whether it committed,
-- and otherwise a page of the ids written since, with their revisions.
function procedures.commit_if_unchanged(expected_length, revision)
  local changes = redis.call('ZRANGEBYSCORE', KEYS[3], '(' .. revision, '+inf', 'WITHSCORES', 'LIMIT', 0, 1000)
  if #changes > 0 then return { 0, changes } end
  local result = procedures.commit(expected_length)
  return type(result) == 'table' and result or { result, {} }
end

-- Returns the number of documents that it removed from the inbox. An id that is already stored is skipped.
function procedures.drain_inbox()
  local items = redis.call('LRANGE', KEYS[5], 0, 1999)
  for index = 1, #items, 2 do
    if redis.call('HEXISTS', KEYS[2], items[index]) == 0 then write_document(items[index], items[index + 1]) end
  end
  if #items > 0 then redis.call('LTRIM', KEYS[5], #items, -1) end
  return #items / 2
end

-- KEYS: those of the collection 'keys', and a hash from instance to heartbeat time. The first command is a write, so
-- that the heartbeat fails on a Redis that is out of memory or read-only.
function procedures.send_heartbeat(instance, now, epoch, format)
  redis.call('HSET', KEYS[6], instance, now)
  redis.call('EXPIRE', KEYS[6], 60)
  redis.call('HSETNX', KEYS[1], 'epoch', epoch)
  redis.call('HSETNX', KEYS[1], 'format', format)
  procedures.drain_inbox()
  local meta = redis.call('HMGET', KEYS[1], 'epoch', 'revision')
  return { meta[1], meta[2] or '0', redis.call('HGETALL', KEYS[6]) }
end

-- Usage has no TTL, because a volatile-* policy evicts keys that have one. `RecordStore::remove_expired` deletes it.
--
-- KEYS: the hour, the day, the index of hours, the index of days, the index of each account's keys, each writer's last
-- batch number, and each writer's latest hour.
--
-- A period is a sorted set with all scores 0, so that it can be read in lexicographic order. A member is a name,
-- 'KEY\0ACCOUNT\0', followed by 'ALLOWED LIMITED COST'. `...` has the name and the three counts of each row.
function procedures.add_usage(writer, number, hour, day, ...)
  if tonumber(redis.call('HGET', KEYS[6], writer) or 0) >= tonumber(number) then return end
  redis.call('HSET', KEYS[6], writer, number)
  redis.call('ZADD', KEYS[7], 'GT', hour, writer)
  local rows = { ... }
  for index, period in ipairs({ hour, day }) do
    local period_key, old_members, new_members, index_entries = KEYS[index], {}, {}, {}
    for offset = 1, #rows, 4 do
      local name, allowed, limited, cost = rows[offset], 0, 0, 0
      local member = redis.call('ZRANGEBYLEX', period_key, '[' .. name, '(' .. name .. '~')[1]
      if member then
        old_members[#old_members + 1] = member
        allowed, limited, cost = string.match(member, '(%d+) (%d+) (%d+)', #name + 1)
      elseif index == 2 then
        -- The pair's first usage of this day adds it to the account index.
        local key, account = string.match(name, '(%Z+)%z(%Z+)')
        index_entries[#index_entries + 1] = '0'
        index_entries[#index_entries + 1] = account .. '\0' .. key
      end
      local sums =
        string.format('%d %d %d', allowed + rows[offset + 1], limited + rows[offset + 2], cost + rows[offset + 3])
      new_members[#new_members + 1] = '0'
      new_members[#new_members + 1] = name .. sums
    end
    if #old_members > 0 then redis.call('ZREM', period_key, unpack(old_members)) end
    redis.call('ZADD', period_key, unpack(new_members))
    redis.call('PERSIST', period_key)
    redis.call('ZADD', KEYS[index + 2], period, period)
    if #index_entries > 0 then redis.call('ZADD', KEYS[5], unpack(index_entries)) end
  end
  redis.call('PERSIST', KEYS[5])
end

-- KEYS: an index of periods, the index of each account's keys, and one key for each period in `...`.
-- Removes the TTL of each period that exists, and adds it to the index.
function procedures.persist_periods(...)
  redis.call('PERSIST', KEYS[2])
  for index, period in ipairs({ ... }) do
    if redis.call('PERSIST', KEYS[index + 2]) == 1 then redis.call('ZADD', KEYS[1], period, period) end
  end
end

-- KEYS: an index of periods, and one key for each period in `...`.
function procedures.delete_periods(...)
  redis.call('UNLINK', unpack(KEYS, 2))
  redis.call('ZREM', KEYS[1], ...)
end

-- KEYS: each writer's last batch number, and each writer's latest hour.
function procedures.delete_writers(first_retained_hour)
  local writers = redis.call('ZRANGEBYSCORE', KEYS[2], '-inf', '(' .. first_retained_hour, 'LIMIT', 0, 1000)
  if #writers > 0 then
    redis.call('HDEL', KEYS[1], unpack(writers))
    redis.call('ZREM', KEYS[2], unpack(writers))
  end
  return #writers
end

-- KEYS: a period, and the index of each account's keys. Looks up `count` keys of `account`, starting at `first_key`.
-- Returns the last of those keys if there may be more, and their members in the period.
function procedures.list_account_usage(account, first_key, count)
  local members, key = {}, ''
  local range = { '[' .. account .. '\0' .. first_key, '(' .. account .. '\1' }
  local index_entries = redis.call('ZRANGEBYLEX', KEYS[2], range[1], range[2], 'LIMIT', 0, count)
  for _, entry in ipairs(index_entries) do
    key = string.sub(entry, #account + 2)
    local name = key .. '\0' .. account .. '\0'
    members[#members + 1] = redis.call('ZRANGEBYLEX', KEYS[1], '[' .. name, '(' .. name .. '~')[1]
  end
  return { #index_entries == tonumber(count) and key, members }
end

-- Returns 1 for each of KEYS that exists, and 0 for each other.
function procedures.check_keys_exist()
  local exists_flags = {}
  for index, key in ipairs(KEYS) do exists_flags[index] = redis.call('EXISTS', key) end
  return exists_flags
end

function procedures.add_breaches(max_count, ...)
  redis.call('LPUSH', KEYS[1], ...)
  redis.call('LTRIM', KEYS[1], 0, max_count - 1)
end

-- KEYS[1] is a hash with the unreported 'count' of one alert group, and the earliest time of its 'next' alert.
function procedures.deduplicate_alert(count, interval, now)
  local pending_count = redis.call('HINCRBY', KEYS[1], 'count', count)
  local next_at = tonumber(redis.call('HGET', KEYS[1], 'next') or 0)
  redis.call('PEXPIRE', KEYS[1], format_integer(interval / 1000 * 3 + 60000))
  if tonumber(now) < next_at or pending_count == 0 then return { 0, next_at } end
  redis.call('HSET', KEYS[1], 'count', 0, 'next', format_integer(now + interval))
  return { pending_count, now + interval }
end

-- KEYS: the reports, and when each was posted.
function procedures.post_report(instance, report, now, stale_before)
  redis.call('HSET', KEYS[1], instance, report)
  redis.call('ZADD', KEYS[2], now, instance)
  for _, stale_instance in ipairs(redis.call('ZRANGEBYSCORE', KEYS[2], '-inf', stale_before)) do
    redis.call('HDEL', KEYS[1], stale_instance)
    redis.call('ZREM', KEYS[2], stale_instance)
  end
  redis.call('EXPIRE', KEYS[1], 3600)
  redis.call('EXPIRE', KEYS[2], 3600)
end

return procedures[ARGV[1]](unpack(ARGV, 2))

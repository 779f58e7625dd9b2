-- The procedures of `JobStore`. ARGV[1] is the procedure's name, and the rest of ARGV are its arguments.
--
-- A job's position is 'QUEUE\nSTATE\nNUMBER', with the number padded to 16 digits. The keys are:
-- - META: a hash whose field 'jobs' is the last job number.
-- - POSITIONS, REQUESTS, PROGRESS, BODIES: hashes by job id. A job that is done has no body.
-- - ORDER: a sorted set of each position followed by the id. All scores are 0, so the jobs of one queue and state are a
--   lexicographic range, in order of arrival.
-- - DEPTHS: a hash from 'QUEUE\nSTATE' to the number of jobs.
-- - EXPIRIES: a sorted set of the ids of done jobs, scored by expiry.
-- - LEADERS: a hash from a queue to its lease, 'EXPIRY HOLDER'.
-- - IDS: a hash from an id's prefix to the id. An id that is no longer than a prefix has no entry.
local META, POSITIONS, REQUESTS, PROGRESS, BODIES, ORDER, DEPTHS, EXPIRIES, LEADERS, IDS = unpack(KEYS)
-- Equal to Job::ID_PREFIX_LENGTH.
local ID_PREFIX_LENGTH = 36
local procedures = {}

local function adjust_depth(queue, state, delta)
  local field = queue .. '\n' .. state
  if redis.call('HINCRBY', DEPTHS, field, delta) == 0 then redis.call('HDEL', DEPTHS, field) end
end

-- Returns the job's queue, state and number, or nil if there is no such job.
local function get_position(id)
  return string.match(redis.call('HGET', POSITIONS, id) or '', '^(.*)\n(.*)\n(.*)$')
end

local function insert_position(id, queue, state, number)
  local position = queue .. '\n' .. state .. '\n' .. number
  redis.call('HSET', POSITIONS, id, position)
  redis.call('ZADD', ORDER, 0, position .. id)
  adjust_depth(queue, state, 1)
end

local function remove_position(id, queue, state, number)
  redis.call('ZREM', ORDER, queue .. '\n' .. state .. '\n' .. number .. id)
  adjust_depth(queue, state, -1)
end

local function read_job(id, body)
  local position = redis.call('HGET', POSITIONS, id)
  return position and { id, position, redis.call('HGET', REQUESTS, id), redis.call('HGET', PROGRESS, id), body or '' }
end

-- Returns the expiry and the holder of the queue's most recent lease.
local function get_lease(queue)
  return string.match(redis.call('HGET', LEADERS, queue) or '', '^(%d+) (.*)$')
end

function procedures.add(id, queue, request, progress, body, max_jobs)
  local prefix = string.sub(id, 1, ID_PREFIX_LENGTH)
  for _, existing_id in ipairs({ prefix, redis.call('HGET', IDS, prefix) or id }) do
    if redis.call('HEXISTS', POSITIONS, existing_id) == 1 then return { 'existing', existing_id } end
  end
  local depth, field_prefix = 0, queue .. '\n'
  local unfinished_fields =
    { field_prefix .. 'queued', field_prefix .. 'sending', field_prefix .. 'failed', field_prefix .. 'unknown' }
  for _, job_count in ipairs(redis.call('HMGET', DEPTHS, unpack(unfinished_fields))) do
    depth = depth + (job_count or 0)
  end
  if depth >= tonumber(max_jobs) then return { 'full', id } end
  insert_position(id, queue, 'queued', string.format('%016d', redis.call('HINCRBY', META, 'jobs', 1)))
  redis.call('HSET', REQUESTS, id, request)
  redis.call('HSET', PROGRESS, id, progress)
  redis.call('HSET', BODIES, id, body)
  if prefix ~= id then redis.call('HSET', IDS, prefix, id) end
  return { 'new', id }
end

function procedures.get_job(id)
  return read_job(id, redis.call('HGET', BODIES, id))
end

function procedures.list(queue, state, first_number, limit)
  local range_prefix = queue .. '\n' .. state .. '\n'
  -- ':' sorts directly after the digits.
  local range_start, range_end = '[' .. range_prefix .. first_number, '(' .. range_prefix .. ':'
  local jobs = redis.call('ZRANGEBYLEX', ORDER, range_start, range_end, 'LIMIT', 0, limit)
  for index, entry in ipairs(jobs) do jobs[index] = read_job(string.sub(entry, #range_prefix + 17)) end
  return jobs
end

function procedures.acquire_lease(queue, holder, now, expires_at)
  local lease_expiry, current_holder = get_lease(queue)
  if current_holder and current_holder ~= holder and tonumber(lease_expiry) > tonumber(now) then
    return 'held_by_other'
  end
  -- At maxmemory, Redis allows a script to write once it has deleted something. Without a leader the queue could not
  -- drain and free that memory.
  redis.call('HDEL', LEADERS, queue)
  redis.call('HSET', LEADERS, queue, expires_at .. ' ' .. holder)
  return current_holder == holder and 'renewed' or 'acquired'
end

-- `...` has five values for each change: id, from_state, to_state, progress and expires. An empty `holder` skips the
-- lease check. Returns 1 if all changes were applied, and 0 if none was.
function procedures.apply_changes(queue, holder, ...)
  local changes = { ... }
  local _, current_holder = get_lease(queue)
  if holder ~= '' and holder ~= current_holder then return 0 end
  for index = 1, #changes, 5 do
    local _, state = get_position(changes[index])
    if state ~= changes[index + 1] then return 0 end
  end
  for index = 1, #changes, 5 do
    local id, from_state, to_state, progress, expires = unpack(changes, index, index + 4)
    local _, _, number = get_position(id)
    remove_position(id, queue, from_state, number)
    insert_position(id, queue, to_state, number)
    redis.call('HSET', PROGRESS, id, progress)
    if to_state == 'done' then redis.call('HDEL', BODIES, id) end
    if expires ~= '' then redis.call('ZADD', EXPIRIES, expires, id) end
  end
  return 1
end

function procedures.remove(id, expected_state)
  local queue, state, number = get_position(id)
  if state ~= expected_state then return 0 end
  remove_position(id, queue, state, number)
  for _, hash in ipairs({ POSITIONS, REQUESTS, PROGRESS, BODIES }) do redis.call('HDEL', hash, id) end
  redis.call('ZREM', EXPIRIES, id)
  if #id > ID_PREFIX_LENGTH then redis.call('HDEL', IDS, string.sub(id, 1, ID_PREFIX_LENGTH)) end
  return 1
end

function procedures.list_expired(now, limit)
  local jobs = {}
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', EXPIRIES, '-inf', now, 'LIMIT', 0, limit)) do
    jobs[#jobs + 1] = read_job(id) or nil
  end
  return jobs
end

function procedures.expire(now)
  local removed_count = 0
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', EXPIRIES, '-inf', now, 'LIMIT', 0, 500)) do
    removed_count = removed_count + procedures.remove(id, 'done')
  end
  return removed_count
end

return procedures[ARGV[1]](unpack(ARGV, 2))

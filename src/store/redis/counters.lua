-- Applies a batch of transactions, in order, to the counter sets in KEYS. It implements the same steps as
-- ratelimit/counter.rs and ratelimit/counter_set.rs, and a test in store/tests.rs compares the two.
--
-- All formats are binary and little-endian, because Lua's conversion of a number to text keeps only 14 digits. Times
-- are Unix microseconds, and a field without a type is a double.
-- - ARGV[1], for each transaction: now, scheduled_at, update_count (u16). Then, for each update: key_index (u16, into
--   KEYS), mode (u8), algorithm (u8: 0 for an expiry log, 1 for a leaky bucket), id, amount, capacity, expiry_or_rate.
-- - The reply, for each update: is_allowed (u8), used, next_expiry, available_at.
-- - A stored value, for each counter: id, sum, entry_count, and 16 bytes for each entry. An expiry log has (expiry,
--   amount) entries, sorted by expiry. A leaky bucket has one entry, (empty_at, updated_at), and sum is its level.
--
-- In this script a counter is { sum, entries }, where entries is still the encoded string. Its last entry starts at
-- offset #entries - 15.
local decode, encode, sub, ceil, max = struct.unpack, struct.pack, string.sub, math.ceil, math.max
-- The discriminants of UpdateMode. Any other mode only reads.
local ACQUIRE, ACQUIRE_IF_AVAILABLE, FORCE_ADD, RELEASE, RAISE_TO = 1, 2, 3, 4, 5
local NEVER = 2 ^ 53

local stored_values = redis.call('MGET', unpack(KEYS))
local counter_sets, is_changed = {}, {}

local function load_counter_set(key_index)
  local counter_set, encoded, offset = {}, stored_values[key_index] or '', 1
  while offset < #encoded do
    local id, sum, entry_count, entries_offset = decode('<ddd', encoded, offset)
    offset = entries_offset + 16 * entry_count
    counter_set[id] = { sum, sub(encoded, entries_offset, offset - 1) }
  end
  counter_sets[key_index] = counter_set
  return counter_set
end

-- Sets a leaky bucket's level. updated_at never decreases, so a backward clock step cannot drain an interval twice.
local function set_level(counter, level, rate, now)
  local updated_at = now
  if counter[2] ~= '' then updated_at = max(now, (decode('<d', counter[2], 9))) end
  if level > 0 then
    counter[1], counter[2] = level, encode('<dd', updated_at + ceil(level / rate), updated_at)
  else
    counter[1], counter[2] = 0, ''
  end
end

-- Removes the usage that has expired or drained by `now`. For a leaky bucket, `amount` below is its updated_at.
local function remove_expired(counter, is_bucket, rate, now)
  local entries = counter[2]
  if entries == '' then return end
  local expiry, amount, offset = decode('<dd', entries)
  if expiry > now then
    if is_bucket then set_level(counter, counter[1] - rate * max(now - amount, 0), rate, now) end
  elseif decode('<d', entries, #entries - 15) <= now then
    counter[1], counter[2] = 0, ''
  else
    while expiry <= now do
      counter[1] = counter[1] - amount
      expiry, amount, offset = decode('<dd', entries, offset)
    end
    counter[2] = sub(entries, offset - 16)
  end
end

-- Returns the time by which `excess` has expired or drained. The extra microsecond covers rounding in the drain.
local function compute_available_at(counter, is_bucket, rate, excess, now)
  if is_bucket then return now + ceil(excess / rate) + 1 end
  for offset = 1, #counter[2], 16 do
    local expiry, amount = decode('<dd', counter[2], offset)
    excess = excess - amount
    if excess <= 0 then return expiry end
  end
  return NEVER
end

-- Adds `delta`, which may be negative, to the expiry log's entry for `expiry`. An entry that reaches zero is removed.
local function adjust_entry(counter, expiry, delta)
  local entries = counter[2]
  if entries == '' or decode('<d', entries, #entries - 15) < expiry then
    if delta > 0 then counter[1], counter[2] = counter[1] + delta, entries .. encode('<dd', expiry, delta) end
    return
  end
  for offset = #entries - 15, 1, -16 do
    local entry_expiry, amount = decode('<dd', entries, offset)
    if entry_expiry == expiry then
      delta = max(delta, -amount)
      local entry = amount + delta > 0 and encode('<dd', expiry, amount + delta) or ''
      counter[1], counter[2] = counter[1] + delta, sub(entries, 1, offset - 1) .. entry .. sub(entries, offset + 16)
      return
    elseif entry_expiry < expiry then
      if delta > 0 then
        counter[1] = counter[1] + delta
        counter[2] = sub(entries, 1, offset + 15) .. encode('<dd', expiry, delta) .. sub(entries, offset + 16)
      end
      return
    end
  end
  if delta > 0 then counter[1], counter[2] = counter[1] + delta, encode('<dd', expiry, delta) .. entries end
end

local request, position, earliest_now = ARGV[1], 1, NEVER
local reply, reply_count = {}, 0
-- The values of each update of the current transaction, passed from the first pass to the second.
local key_indexes, counters, modes, bucket_flags, amounts, expiries_or_rates, available_times =
  {}, {}, {}, {}, {}, {}, {}

while position < #request do
  local now, scheduled_at, update_count
  now, scheduled_at, update_count, position = decode('<ddH', request, position)
  if now < earliest_now then earliest_now = now end

  -- First pass: remove expired usage, apply releases, and decide whether the transaction is allowed.
  local is_allowed = 1
  for index = 1, update_count do
    -- `expiry_or_rate` is the amount's expiry in an expiry log, or a leaky bucket's drain rate per microsecond.
    local key_index, mode, algorithm, id, amount, capacity, expiry_or_rate
    key_index, mode, algorithm, id, amount, capacity, expiry_or_rate, position = decode('<HBBdddd', request, position)
    local counter_set, is_bucket = counter_sets[key_index] or load_counter_set(key_index), algorithm == 1
    local counter = counter_set[id]
    if not counter then
      counter = { 0, '' }
      counter_set[id] = counter
    end
    if is_bucket and counter[2] ~= '' then is_changed[key_index] = true end
    remove_expired(counter, is_bucket, expiry_or_rate, now)
    if mode == RELEASE then
      if is_bucket then
        set_level(counter, counter[1] - amount, expiry_or_rate, now)
      else
        adjust_entry(counter, expiry_or_rate, -amount)
      end
      is_changed[key_index] = true
    end
    local available_at, excess = now, counter[1] + amount - capacity
    if excess > 0 then
      available_at = amount > capacity and NEVER
        or compute_available_at(counter, is_bucket, expiry_or_rate, excess, now)
    end
    if mode == ACQUIRE and available_at > scheduled_at then is_allowed = 0 end
    key_indexes[index], counters[index], modes[index], bucket_flags[index] = key_index, counter, mode, is_bucket
    amounts[index], expiries_or_rates[index], available_times[index] = amount, expiry_or_rate, available_at
  end

  -- Second pass: add the amounts if the transaction is allowed, and build the reply.
  for index = 1, update_count do
    local counter, mode, amount = counters[index], modes[index], 0
    if is_allowed == 1 then
      if mode == ACQUIRE or mode == FORCE_ADD
        or (mode == ACQUIRE_IF_AVAILABLE and available_times[index] <= scheduled_at) then
        amount = amounts[index]
      elseif mode == RAISE_TO then
        amount = amounts[index] - counter[1]
      end
    end
    if amount > 0 then
      if bucket_flags[index] then
        -- A reserved amount must not drain before `scheduled_at`.
        local rate = expiries_or_rates[index]
        set_level(counter, max(counter[1], rate * (scheduled_at - now)) + amount, rate, now)
      else
        adjust_entry(counter, expiries_or_rates[index], amount)
      end
      is_changed[key_indexes[index]] = true
    end
    reply_count = reply_count + 1
    local next_expiry = counter[2] == '' and now or decode('<d', counter[2])
    reply[reply_count] = encode('<Bddd', is_allowed, counter[1], next_expiry, available_times[index])
  end
end

-- Write each changed counter set once, without its expired counters, and with a TTL that ends 1 s after its expiry. TTL
-- strings are cached, because many sets have the same expiry and formatting a number is slow.
local ttl_by_expiry = {}
for key_index in pairs(is_changed) do
  local encoded, set_expiry = '', 0
  for id, counter in pairs(counter_sets[key_index]) do
    local entries = counter[2]
    local counter_expiry = entries == '' and 0 or decode('<d', entries, #entries - 15)
    if counter_expiry > earliest_now then
      encoded = encoded .. encode('<ddd', id, counter[1], #entries / 16) .. entries
      if counter_expiry > set_expiry then set_expiry = counter_expiry end
    end
  end
  if encoded ~= '' then
    ttl_by_expiry[set_expiry] = ttl_by_expiry[set_expiry]
      or string.format('%d', (set_expiry - earliest_now) / 1000 + 1000)
    redis.call('SET', KEYS[key_index], encoded, 'PX', ttl_by_expiry[set_expiry])
  elseif stored_values[key_index] then
    redis.call('DEL', KEYS[key_index])
  end
end

return table.concat(reply)

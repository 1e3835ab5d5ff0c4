-- The general code starts here: exact arithmetic, and keys.
-- A visit writes nothing until it has read all, because an error does not undo a script's writes.
local min, max = math.min, math.max
local operation, now, manual, request, position -- Of the current visit.

local kernels = {}

-- The quotient and remainder of a * b / c, for b below 2^45 and c below 2^50. A quotient stops at NEVER.
local function scale(a, b, c)
  local product = a * b
  if product < NEVER then
    local rest = product % c
    return (product - rest) / c, rest
  end
  local quotient, rest = 0, 0
  for power = 52, 0, -2 do
    local digit = math.floor(a / 2 ^ power)
    a = a - digit * 2 ^ power
    local top = rest * 4 + digit * b
    rest = top % c
    quotient = quotient * 4 + (top - rest) / c
    if quotient >= NEVER then return NEVER, 0 end
  end
  return quotient, rest
end

local function check_version(data)
  local version = string.byte(data)
  if version ~= VERSION then error({err = 'FORMAT ' .. (version or 0)}) end
end

-- The millisecond at which the key may go: 0 for now, nil for never.
local function key_expiry(cell)
  local idle = cell.expires > cell.blocked_until and cell.expires or cell.blocked_until
  if idle == 0 or (idle <= now and not manual) then return 0 end
  if idle < NEVER and not manual then return ceil(idle / 1000) end
end

-- A bucket and a counter are each two numbers, x and y, in a string key.
local function load_pair(cell)
  local data = call('GET', cell.key)
  if data then
    check_version(data)
    local _
    _, cell.at, cell.expires, cell.blocked_until, cell.generation, cell.x, cell.y = read(PAIR, data)
  end
end

local function save_pair(cell)
  local ends = key_expiry(cell)
  if ends == 0 then return call('UNLINK', cell.key) end
  local data = pack(PAIR, VERSION, cell.at, cell.expires, cell.blocked_until, cell.generation, cell.x, cell.y)
  if ends then call('SET', cell.key, data, 'PXAT', ends) else call('SET', cell.key, data) end
end

-- Each cell also holds its limit and its call. A table of over 16 fields would take twice the room, so the
-- fields that are rarely used are left nil.
local function load_cells(keys_before, count)
  local cells = {}
  for i = 1, count do
    local kernel, period, amount, capacity, leaky_burst, slots, span, phase, from_first, leased, cost, overdraft,
      max_delay, duration, stamp, generation, spare, lateness, after = read('<BdddddddBBdddddddd', request, position)
    position = after
    local cell = {
      key = KEYS[keys_before + i], kernel = kernels[kernel], period = period, amount = amount, capacity = capacity,
      leaky_burst = leaky_burst, slots = slots, span = span, cost = cost,
      at = 0, expires = 0, blocked_until = 0, generation = 0, x = 0, y = 0,
    }
    if phase > 0 then cell.phase = phase end
    if from_first == 1 then cell.from_first = true end
    if leased == 1 then cell.leased = true end
    if overdraft > 0 then cell.overdraft = overdraft end
    if max_delay < NEVER then cell.max_delay = max_delay end
    if spare > 0 then cell.spare, cell.lateness = spare, lateness end
    if duration > 0 then cell.duration = duration end
    if generation > 0 then cell.receipt = {stamp = stamp, generation = generation} end
    cell.kernel.load(cell)
    cells[i] = cell
  end
  return cells
end

-- `lateness` is for a ledger alone, and may be nil.
local function charge(cell, cost, lateness)
  local fresh = now >= cell.expires
  local t = (fresh or now > cell.at) and now or cell.at
  if fresh then
    cell.generation = real_now
  elseif cell.leased and t == cell.at and not manual then
    t = t + 1 -- Each lease gets a stamp of its own, so that a release which is sent twice cannot free another.
  end
  local stamp = cell.kernel.charge(cell, fresh, t, cost, lateness)
  cell.at = t
  return stamp
end

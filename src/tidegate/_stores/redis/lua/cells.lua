-- The start of every script: the clock, exact arithmetic, and keys. script.py joins the files.
-- Lua has only doubles, which are exact below 2^53. Nothing is written until all has been read,
-- because an error does not undo a script's writes.
local NEVER, HORIZON, MAX_USAGE, VERSION = 2 ^ 53, 3155760000000000, 1e15, 1
local call, pack, read, fmod, min, max = redis.call, struct.pack, struct.unpack, math.fmod, math.min, math.max

local time = call('TIME')
local real_now = time[1] * 1000000 + time[2]
local operation, now, position = read('<Bd', ARGV[1])
local manual = now >= 0
if not manual then now = real_now end

local kernels = {}

-- The quotient and remainder of a * b / c, for b below 2^45 and c below 2^50. A quotient stops at NEVER.
local function scale(a, b, c)
  local product = a * b
  if product < NEVER then
    local rest = fmod(product, c)
    return (product - rest) / c, rest
  end
  local quotient, rest = 0, 0
  for power = 52, 0, -2 do
    local digit = math.floor(a / 2 ^ power)
    a = a - digit * 2 ^ power
    local top = rest * 4 + digit * b
    rest = fmod(top, c)
    quotient = quotient * 4 + (top - rest) / c
    if quotient >= NEVER then return NEVER, 0 end
  end
  return quotient, rest
end

local function check_version(data)
  if data:byte() ~= VERSION then error({err = 'FORMAT ' .. (data:byte() or 0)}) end
end

-- The millisecond at which the key may go: 0 for now, nil for never.
local function end_of(cell)
  local idle = max(cell.expires, cell.blocked)
  if idle == 0 or (idle <= now and not manual) then return 0 end
  if idle < NEVER and not manual then return (idle + 999 - fmod(idle + 999, 1000)) / 1000 end
end

-- A bucket and a counter are each two numbers, x and y, in a string key.
local function load_pair(cell)
  local data = call('GET', cell.key)
  if data then
    check_version(data)
    cell.at, cell.expires, cell.blocked, cell.life, cell.x, cell.y = read('<xI7I7I7I7I7I7', data)
  end
end

local function save_pair(cell)
  local ends = end_of(cell)
  if ends == 0 then return call('UNLINK', cell.key) end
  local data = pack('<BI7I7I7I7I7I7', VERSION, cell.at, cell.expires, cell.blocked, cell.life, cell.x, cell.y)
  if ends then call('SET', cell.key, data, 'PXAT', ends) else call('SET', cell.key, data) end
end

-- Each cell also holds its limit and its call.
local function load_cells()
  local cells = {}
  for i = 1, #KEYS do
    local kernel, period, amount, capacity, undelayed, slots, span, cost, mark, receipt, after =
      read('<Bddddddddd', ARGV[1], position)
    position = after
    cells[i] = {
      key = KEYS[i], kernel = kernels[kernel], period = period, amount = amount, capacity = capacity,
      undelayed = undelayed, slots = slots, span = span, cost = cost, mark = mark, receipt = receipt,
      at = 0, expires = 0, blocked = 0, life = 0, x = 0, y = 0,
    }
    kernels[kernel].load(cells[i])
  end
  return cells
end

local function charge(cell, cost)
  local fresh = now >= cell.expires
  local t = fresh and now or max(now, cell.at)
  if fresh then cell.life = real_now end
  local mark = cell.kernel.charge(cell, fresh, t, cost)
  cell.at = t
  return mark
end

local ROW = '<i8i8i8i8i8i8i8'

-- HIT, PEEK and TAKE: the twin of `decide` and `_take` in _core/engine.py.
local PEEK, TAKE, SPARE_SHARE = 1, 7, 8

local function visit(cells)
  local judgements, results, charging = {}, {}, operation ~= PEEK
  for i = 1, #cells do
    local cell = cells[i]
    local need, room, reset, delay = cell.cost - (cell.overdraft or 0), cell.capacity, 0, 0
    local wait = need > room and NEVER or 0
    if now < cell.expires then
      local t, lacking_for = now > cell.at and now or cell.at, nil
      reset = cell.expires < NEVER and cell.expires - now or NEVER
      room, lacking_for = cell.kernel.look(cell, t, wait > 0 and 0 or need)
      if need > 0 and wait == 0 then
        if lacking_for > 0 then
          wait = min(reset, lacking_for + (t - now))
        elseif cell.leaky_burst > 0 then
          delay = cell.kernel.wait_for_level(cell, t, cell.leaky_burst - 1)
          if delay > 0 then delay = min(reset, delay + (t - now)) end
          if cell.max_delay and delay > cell.max_delay then wait, delay = delay - cell.max_delay, 0 end
        end
      end
    end
    if wait > 0 or now < cell.blocked_until then charging = false end
    judgements[i] = {room = room, wait = wait, reset = reset, delay = delay, is_charged = false}
  end

  for i = 1, #cells do
    local cell, judged = cells[i], judgements[i]
    local room, wait, reset, delay = judged.room, judged.wait, judged.reset, judged.delay
    local blocked_for, stamp, generation, used = 0, 0, 0, cell.capacity - room
    local taken = charging and cell.spare and max(0, min(cell.spare, math.floor((room - cell.cost) / SPARE_SHARE))) or 0
    judged.is_charged = charging and cell.cost + taken > 0
    if judged.is_charged then
      stamp = charge(cell, cell.cost + taken, taken > 0 and cell.lateness or nil)
      room, used, generation = room - cell.cost, used + cell.cost, cell.generation
      reset = cell.expires < NEVER and cell.expires - now or NEVER
    else
      if room >= cell.capacity then
        reset = 0
      elseif cell.kernel.wait_for_level then
        local t = max(now, cell.at)
        reset = min(reset, cell.kernel.wait_for_level(cell, t, 0) + (t - now))
      end
      if now < cell.blocked_until then
        blocked_for = cell.blocked_until - now
        room, wait, reset, delay = 0, max(wait, blocked_for), max(reset, blocked_for), 0
      end
    end
    results[i] = pack(RESULT, room > 0 and room or 0, wait, reset, delay, blocked_for, stamp, generation, used)
    if operation == TAKE then results[i] = results[i] .. pack('<i8', taken) end
  end

  for i = 1, #cells do
    if judgements[i].is_charged then cells[i].kernel.save(cells[i]) end
  end
  return results[2] and table.concat(results) or results[1]
end

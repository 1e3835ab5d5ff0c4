-- HIT and PEEK: the twin of `_decide` in _engine.py.
local function visit(cells)
  local rows, charging = {}, operation == 0
  for i = 1, #cells do
    local cell = cells[i]
    local cost, room, reset, delay = cell.cost, cell.capacity, 0, 0
    local wait = cost > room and NEVER or 0
    if now < cell.expires then
      local t, needed = now > cell.at and now or cell.at, nil
      reset = cell.expires < NEVER and cell.expires - now or NEVER
      room, needed = cell.kernel.look(cell, t, wait > 0 and 0 or cost)
      if cost > 0 and wait == 0 then
        if needed > 0 then
          wait = min(reset, needed + (t - now))
        elseif cell.undelayed > 0 then
          delay = cell.kernel.wait_for_level(cell, t, cell.undelayed - 1)
          if delay > 0 then delay = min(reset, delay + (t - now)) end
          if cell.mark > 0 and delay >= cell.mark then wait, delay = delay - cell.mark + 1, 0 end
        end
      end
    end
    if wait > 0 or now < cell.blocked then charging = false end
    rows[i] = {room, wait, reset, delay}
  end

  for i = 1, #cells do
    local cell, row = cells[i], rows[i]
    local room, wait, reset, delay, mark, life = row[1], row[2], row[3], row[4], 0, 0
    if charging and cell.cost > 0 then
      mark = charge(cell, cell.cost)
      room, life, reset = room - cell.cost, cell.life, cell.expires < NEVER and cell.expires - now or NEVER
    else
      if room >= cell.capacity then
        reset = 0
      elseif cell.kernel.wait_for_level then
        local t = max(now, cell.at)
        reset = min(reset, cell.kernel.wait_for_level(cell, t, 0) + (t - now))
      end
      if now < cell.blocked then
        mark = cell.blocked - now
        room, wait, reset, delay = 0, max(wait, mark), max(reset, mark), 0
      end
    end
    rows[i] = pack(ROW, room > 0 and room or 0, wait, reset, delay, mark, life, 0)
  end

  for i = 1, charging and #cells or 0 do
    if cells[i].cost > 0 then cells[i].kernel.save(cells[i]) end
  end
  return rows[2] and table.concat(rows) or rows[1]
end

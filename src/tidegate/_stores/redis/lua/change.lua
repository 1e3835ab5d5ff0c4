-- The twin of `_CHANGES` in _engine.py.
local SETTLE, RENEW, BLOCK = 2, 3, 4

local function refund(cell, amount)
  local t = max(now, cell.at)
  if cell.kernel.refund(cell, t, amount, cell.mark) then
    cell.at, cell.expires = t, cell.expires > t and cell.expires or 0
  end
end

local function visit(cells)
  local rows, changed = {}, {}
  for i, cell in ipairs(cells) do
    local holds = cell.life == cell.receipt and now < cell.expires
    local mark, life = 0, 0
    changed[i] = true
    if operation == SETTLE and cell.cost > 0 then
      charge(cell, cell.cost)
    elseif operation == SETTLE and holds then
      refund(cell, -cell.cost)
    elseif operation == RENEW and holds and cell.kernel.held(cell, max(now, cell.at), cell.mark) >= cell.cost then
      mark, life = charge(cell, cell.cost), cell.life
      refund(cell, cell.cost)
    elseif operation == BLOCK then
      cell.blocked = max(cell.blocked, now + cell.cost)
    elseif operation > BLOCK then
      cell.expires, cell.blocked = 0, 0
    else
      changed[i] = false
    end
    rows[i] = pack(ROW, 0, 0, 0, 0, mark, life, 0)
  end

  for i, cell in ipairs(cells) do
    if changed[i] then cell.kernel.save(cell) end
  end
  return table.concat(rows)
end

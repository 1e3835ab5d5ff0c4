-- The twin of `_CHANGES` and `_amend` in _core/engine.py.
local SETTLE, RENEW, BLOCK, RESET, UNBLOCK, AMEND = 2, 3, 4, 5, 6, 8

local function refund(cell, amount)
  local t = max(now, cell.at)
  if cell.kernel.refund(cell, t, amount, cell.receipt.stamp) then
    cell.at, cell.expires = t, cell.expires > t and cell.expires or 0
  end
end

local function visit(cells)
  local results, changed = {}, {}
  local mark, marked = operation == AMEND and cells[1], 0
  if mark then
    marked = now < mark.blocked_until and mark.at or 0
    mark.at, mark.blocked_until = max(marked, mark.receipt and mark.receipt.stamp or 0), now + mark.duration
    operation = marked < NEVER and (mark.at == NEVER and SETTLE or RENEW) -- Under a closed mark, nothing.
    results[1], changed[1] = pack(RESULT, 0, 0, 0, 0, 0, marked, 0, 0), true
  end
  for i = #results + 1, #cells do
    local cell = cells[i]
    if marked > 0 and cell.receipt then cell.receipt.stamp = marked end
    local is_current = cell.receipt and cell.receipt.generation == cell.generation and now < cell.expires
    local stamp, generation = 0, 0
    changed[i] = true
    if operation == SETTLE and cell.cost > 0 then
      stamp = charge(cell, cell.cost)
      generation = cell.generation
    elseif operation == SETTLE and is_current then
      refund(cell, -cell.cost)
    elseif operation == RENEW and is_current
      and cell.kernel.held(cell, max(now, cell.at), cell.receipt.stamp) >= cell.cost then
      stamp, generation = charge(cell, cell.cost), cell.generation
      refund(cell, cell.cost)
    elseif operation == BLOCK then
      cell.blocked_until = max(cell.blocked_until, now + (cell.duration or 0))
    elseif operation == UNBLOCK then
      cell.blocked_until = 0
    elseif operation == RESET then
      cell.expires, cell.blocked_until = 0, 0
    else
      changed[i] = false
    end
    if mark then mark.at = max(mark.at, stamp) end
    results[i] = pack(RESULT, 0, 0, 0, 0, 0, stamp, generation, 0)
  end

  for i, cell in ipairs(cells) do
    if changed[i] then cell.kernel.save(cell) end
  end
  return table.concat(results)
end

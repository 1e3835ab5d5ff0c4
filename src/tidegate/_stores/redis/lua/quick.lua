-- Making functions and tables is most of a script's time. So plain hits come here first, where one limit needs none.
-- At the first visit that is not plain it stops, before writing, and the general code takes over.
local CALL_SIZE = 123 -- With its limit, in bytes.
for i = 1, #ARGV do
  local request = ARGV[i]
  local count, manual_now, position = read('<xBd', request)
  local now = manual_now >= 0 and manual_now or real_now
  local admitted, refused, judged, all_have_room = '', '', 0, true -- The first two are the reply, either way.
  local postponed, postpone -- The writes for all limits but the last, which may yet refuse.
  if count > 1 then
    postponed, postpone = {}, function(...) postponed[#postponed + 1] = {...} end
  end

  for n = 1, count do
    local kernel, period, amount, capacity, leaky_burst, slots, span, cost =
      read('<Bddddddxxxxxxxxxxd', request, position + (n - 1) * CALL_SIZE) -- Each x skips a byte.
    local key, write = KEYS[keys_before + n], n < count and postpone or call
    local room, wait, reset, delay = capacity, 0, 0, 0
    -- Each kernel breaks if the hit is not plain. Otherwise it sets those four as they are before the charge and, if
    -- all have room, charges with `write` and adds to `admitted`. script.py puts the quick_*.lua here.
    -- KERNELS
    judged, all_have_room = n, all_have_room and cost <= room
    if n < count or not all_have_room then
      if room >= capacity then reset = 0 end
      refused = refused .. pack(RESULT, room > 0 and room or 0, wait, reset, delay, 0, 0, 0, capacity - room)
    end
  end

  if judged < count then break end
  if postponed and all_have_room then
    for n = 1, #postponed do call(unpack(postponed[n])) end
  end
  replies[i], keys_before = all_have_room and admitted or refused, keys_before + count
end
if #replies == #ARGV then return replies[2] and replies or replies[1] end

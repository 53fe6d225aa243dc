// A verification's first launch: a thread for each selected position and for each slot of the
// window, and no barrier.
#pragma once

#include "drafts.h"

namespace hisparse {

constexpr int kLookUpThreads = 256;
constexpr int kGroupsPerDraft = (kTopK + kLookUpThreads - 1) / kLookUpThreads;
constexpr int kColumnGroups = kDrafts * kGroupsPerDraft;
constexpr int kWindowGroups = (4 * kWindowWords + kLookUpThreads - 1) / kLookUpThreads;

class LookUp {
 public:
  HS_DEVICE explicit LookUp(const VerifyParams& params)
      : p(params.step),
        t(params.tables),
        handover(params.handover),
        index(group_index().y),
        draft(group_index().x / kGroupsPerDraft),
        column(group_index().x % kGroupsPerDraft * kLookUpThreads + thread_index()),
        request(p.requests[index]),
        length(p.lengths[index * kDrafts + draft]) {}

  HS_DEVICE void run() const {
    if (column >= kTopK) return;
    const uint32_t position = load_now(&p.positions[index][draft * kTopK + column]);
    // A sequence fills at most `length` columns, and SGLang lets the others hold leftovers.
    const bool is_asked = (index < load_or(p.real_batch, p.batch)) & (column < length);
    const int32_t row = is_asked ? row_of(position) : kNoRow;
    p.selected_rows[index][draft * kTopK + column] = row;
    if (is_asked & (p.counters != nullptr)) report(position, row);
  }

 private:
  // A negative position compares as a huge one.
  HS_DEVICE int32_t row_of(uint32_t position) const {
    if (position >= uint32_t(length) || position >= p.context) return kNoRow;
    const int32_t* const rows = t.slot_rows[request];
    const int settled = length - 1 - draft;  // the positions before the first draft
    const int size = handover.misses ? t.sizes[request] : INT32_MAX;
    if (size > settled) return position < t.most_slots ? rows[position] : kNoRow;
    if (int(position) >= settled) return rows[size + position - settled];

    // Loaded before it is known to be needed, since a miss is what the step waits for. The low word
    // is enough: SGLang numbers slots in 32 bits.
    const int32_t host_row = load_now(&p.host_rows[request][position]);
    const uint32_t entry = map_index(t.map_pages[request][position / kMapPage], position);
    const uint32_t slot = load_now(&t.map[entry]);
    if (slot < uint32_t(size)) {
      const int32_t row = rows[slot];
      if (use(t.tenants[row], position, Window(size, settled).place_of(slot))) return row;
    }
    return host_row < 0 ? kNoRow : list_miss(position, entry, host_row);  // never a stale row
  }

  // Whether the row holds the position. All threads that select it store the same value.
  HS_DEVICE bool use(Tenant& stored, uint32_t position, uint32_t place) const {
    const Tenant tenant{load_now(&stored)};
    if (tenant.position() != position) return false;
    if (place < kSlots) {
      handover.pins[index][place] = kKept;
    } else if (!tenant.is_marked()) {
      stored = tenant.with_mark(true);
    }
    return true;
  }

  // The atomics only choose one thread and a place in the list, so they need no ordering: nothing
  // that is stored here is read before the next launch.
  HS_DEVICE int32_t list_miss(uint32_t position, uint32_t entry, int32_t host_row) const {
    if (raise_to(&t.map[entry], kListed) < kListed) {
      const uint32_t miss = add_one(&handover.misses[index]);
      raise_to(&t.map[entry], kListed + miss);
      p.plan.host_rows[index][miss] = host_row;
      p.plan.device_rows[index][miss] = position;  // until it has a row
    }
    return pending(entry);
  }

  // One thread counts every column as a hit. The others, and the next launch, take some back.
  HS_DEVICE void report(uint32_t position, int32_t row) const {
    if (column == 0) count(&p.counters[0], length < kTopK ? length : kTopK);
    if (row != kNoRow) return;
    count(&p.counters[0], -1);
    if (position != ~0u) count(&p.counters[2], 1);
  }

  const Step& p;
  const PagedTables& t;
  const Handover& handover;
  const int index, draft, column;  // in the batch, the request and the draft
  const int request;
  const int length;  // with this draft
};

// The second launch rewrites the usage while some of its workgroups are still choosing by it.
HS_DEVICE void note_window(const VerifyParams& params) {
  const Step& p = params.step;
  const PagedTables& t = params.tables;
  const int index = group_index().y, request = p.requests[index];
  const int settled = p.lengths[index * kDrafts] - 1;
  const uint32_t place = (group_index().x - kColumnGroups) * kLookUpThreads + thread_index();
  const int size = index < load_or(p.real_batch, p.batch) ? t.sizes[request] : INT32_MAX;
  const bool is_cached = size <= settled;
  if (place == 0) params.handover.sizes[index] = is_cached ? size : 0;
  if (!is_cached || place >= 4 * kWindowWords) return;
  uint32_t worth = kKept;
  if (place < kSlots) {
    const int32_t row = t.slot_rows[request][Window(size, settled).slot_at(place)];
    worth = Usage{t.usage[row]}.worth();
  }
  params.handover.worths[index][place] = worth;
}

}  // namespace hisparse

// One request's hot buffer: which slots the selection hits, and which ones make way for its misses.
#pragma once

#include "eviction.h"
#include "selection.h"

namespace hisparse {

// The request's rows of SGLang's tables.
struct SlotTables {
  int32_t* positions;
  const int32_t* rows;
  uint16_t* usage;
};

class Slots {
  // Slots that fit in registers are loaded while the selection is ranked; others, a few at a time.
  static constexpr int kAtOnce = kOwnSlots < 8 ? kOwnSlots : 8;

 public:
  struct Lds {
    alignas(8) uint32_t idle_slots[kWorthLevels];
    Scan<kThreads> scan;
    uint16_t evicted[kTopK];  // by miss
  };

  // A barrier must follow.
  HS_DEVICE Slots(Lds& lds, SlotTables tables) : s(lds), tables(tables) {
    load(0);
    HS_UNROLL
    for (int i = 0; i * kThreads < kWorthLevels; ++i) {
      if (strided(i) < kWorthLevels) s.idle_slots[strided(i)] = 0;
    }
  }

  // Every slot that holds a ranked position leaves its row under that rank. This is the last read
  // of the tables that a swap-in changes.
  HS_DEVICE void claim_hits(const Selection& selection, int32_t* rows_by_rank) {
    HS_UNROLL
    for (int first = 0; first < kOwnSlots; first += kAtOnce) {
      if (first > 0) load(first);
      Selection::Entry entries[kAtOnce];
      selection.find(position, entries);
      HS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (!entries[i].is_member) continue;
        rows_by_rank[entries[i].rank] = row[i];
        hits |= 1u << (first + i);
      }
    }
    HS_UNROLL
    for (uint32_t& usage : stored_usage) await_load(usage);
  }

  // A barrier must follow.
  HS_DEVICE void count_idle() {
    HS_UNROLL
    for (int i = 0; i < kOwnSlots; ++i) {
      if (worth(i) < kWorthLevels) lds_add(&s.idle_slots[worth(i)], 1);
    }
  }

  // For the whole workgroup; a barrier must follow. Lists the `needed` idle slots of least worth,
  // the same in every workgroup. Returns how many it found: fewer only if slots repeat a position.
  HS_DEVICE int choose_evicted(int needed) {
    const int cutoff = find_cutoff(s.idle_slots, needed);
    uint32_t own = 0;  // (below the cutoff, at it)
    HS_UNROLL
    for (int i = 0; i < kOwnSlots; ++i) own += pack(worth(i) < cutoff, worth(i) == cutoff);
    const uint32_t begun = s.scan.begin(own);
    barrier();
    const auto [before, total] = s.scan.finish(begun);
    int next_below = low_of(before), next_at = low_of(total) + high_of(before);
    HS_UNROLL
    for (int i = 0; i < kOwnSlots; ++i) {
      const int n = worth(i) < cutoff ? next_below : worth(i) == cutoff ? next_at : needed;
      if (n < needed) s.evicted[n] = strided(i);
      next_below += worth(i) < cutoff;
      next_at += worth(i) == cutoff;
    }
    const int found = low_of(total) + high_of(total);
    return found < needed ? found : needed;
  }

  HS_DEVICE int32_t evicted_row(int miss) const { return tables.rows[s.evicted[miss]]; }

  HS_DEVICE void store_aged_usage() const {
    HS_UNROLL
    for (int i = 0; i < kOwnSlots; ++i) {
      if (has_slot(i))
        tables.usage[strided(i)] = usage(i).after_step(hits >> i & 1).encode(strided(i));
    }
  }

  // After a barrier that follows store_aged_usage().
  HS_DEVICE void store_new_tenant(int miss, int32_t position) const {
    const int slot = s.evicted[miss];
    tables.positions[slot] = position;
    tables.usage[slot] = Usage{Usage::kOneUse}.encode(slot);
  }

 private:
  HS_DEVICE void load(int first) {
    HS_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const bool exists = first + i < kOwnSlots && has_slot(first + i);
      position[i] = exists ? tables.positions[strided(first + i)] : -1;
      row[i] = exists ? tables.rows[strided(first + i)] : kNoRow;
      if (first + i < kOwnSlots)
        stored_usage[first + i] = exists ? tables.usage[strided(first + i)] : 0;
    }
  }

  HS_DEVICE Usage usage(int i) const { return Usage::decode(stored_usage[i], strided(i)); }

  // kWorthLevels or more for a slot that cannot be evicted.
  HS_DEVICE int worth(int i) const {
    return usage(i).worth() | ((hits >> i & 1) || !has_slot(i) ? kWorthLevels : 0);
  }

  Lds& s;
  const SlotTables tables;
  uint32_t position[kAtOnce];
  int32_t row[kAtOnce];
  uint32_t stored_usage[kOwnSlots];
  uint32_t hits = 0;  // a bit for each own slot
};

}  // namespace hisparse

// Turns a request's selected positions into device rows, and plans the fetches. One workgroup a
// request; no workgroup reads what another writes.
//
// The selection becomes a ranked set in LDS. Every slot looks its position up there and, on a hit,
// leaves its row under that rank. The ranks left without a row are the misses, in position order,
// and the n-th miss takes the n-th evicted slot. Repeated positions share a rank, and so a row.
#pragma once

#include "eviction.h"
#include "plan.h"
#include "ranked_set.h"

#ifndef HS_PRELOAD
#define HS_PRELOAD 8
#endif
namespace hisparse {

struct ResolveParams {
  Table<const int32_t> positions;  // [batch, K]
  Table<int32_t> selected_rows;    // [batch, K], the result
  Indices requests, lengths;       // [batch]
  const int32_t* real_batch;       // the rows from here on are padding; null if there is none
  Table<int32_t> slot_positions;   // [request, B]
  Table<const int32_t> slot_rows;  // [request, B + 1]; the last has the newest position
  Table<uint16_t> slot_usage;      // [request, B]
  Table<const int64_t> host_rows;  // [request, context]
  int64_t context;
  Plan plan;
  int64_t* counters;  // hits, misses, bad positions
};

template <int kTopK, int kSlots, int kContext, int kThreads>
class Resolver {
  // A thread's share. Columns and slots are strided, so that loads coalesce; ranks are consecutive.
  static constexpr int kOwnColumns = (kTopK + kThreads - 1) / kThreads;
  static constexpr int kOwnSlots = (kSlots + kThreads - 1) / kThreads;
  static constexpr int kRanks = kOwnColumns * kThreads;
  static_assert(kOwnSlots <= 32 && kSlots <= 32768, "a bit for each own slot, and 16-bit sums");

  // Slots are loaded into registers at the start if they fit, and otherwise when they are needed.
  static constexpr bool kPreloadsSlots = kOwnSlots <= HS_PRELOAD;

  // K positions touch at most K runs of 32, so in a long sequence a second set numbers the touched
  // runs, and a position's key is its run's rank * 32 + its place in the run.
  using Keys = RankedSet<32 * kTopK, kThreads>;
  static constexpr bool kNeedsRuns = kContext > Keys::kCapacity;
  using Runs = RankedSet<kNeedsRuns ? (kContext + 31) / 32 : 1, kThreads>;
  static constexpr uint32_t kNoKey = ~0u;

  static constexpr int32_t kNoRow = -1, kUnclaimed = -2;

 public:
  struct Lds {
    Keys keys;
    alignas(16) int32_t rows[kRanks];       // by rank
    alignas(16) int32_t positions[kRanks];  // by rank
    uint16_t missing_ranks[kTopK], evicted_slots[kTopK];  // by miss
    alignas(8) uint32_t idle_slots[kWorthLevels];
    uint32_t unserved;  // (columns without a position to serve, those of them that are not -1)
    Scan<kThreads> miss_scan, slot_scan;
    Runs runs;
  };
  static_assert(sizeof(Lds) <= 64 * 1024, "gfx942's LDS");

  HS_DEVICE explicit Resolver(const ResolveParams& params)
      : p(params), s(lds<Lds>()), index(group_index().x), thread(thread_index()) {}

  HS_DEVICE void run() {
    const bool is_padding = p.real_batch && index >= *p.real_batch;
    request = p.requests[index];
    length = p.lengths[index];
    load_columns();
    clear_lds();
    if (is_padding) return serve_padding();
    if (length <= kSlots) return serve_resident();

    preload_slots();
    barrier();
    const int selected = rank_selection();
    claim_hits();
    barrier();

    const uint32_t misses_begun = s.miss_scan.begin(find_misses(selected));
    barrier();
    const Sums misses = s.miss_scan.finish(misses_begun);
    if (misses.total != 0) make_room(selected, misses);
    answer();
    report(misses.total);
  }

 private:
  struct Slot {
    int32_t position, row;
    uint32_t stored_usage;
  };

  struct Miss {
    int rank;
    int32_t position;
    int64_t host_row;
  };

  HS_DEVICE int strided(int i) const { return thread + i * kThreads; }
  HS_DEVICE int own_rank(int i) const { return thread * kOwnColumns + i; }
  HS_DEVICE bool has_column(int i) const { return kTopK % kThreads == 0 || strided(i) < kTopK; }
  HS_DEVICE bool has_slot(int i) const { return kSlots % kThreads == 0 || strided(i) < kSlots; }

  HS_DEVICE void load_columns() {
    const int32_t* own = p.positions[index] + thread;
    HS_UNROLL
    for (int i = 0; i < kOwnColumns; ++i) position[i] = has_column(i) ? own[i * kThreads] : -1;
  }

  HS_DEVICE void write_column(int i, int32_t row) const {
    if (has_column(i)) (p.selected_rows[index] + thread)[i * kThreads] = row;
  }

  HS_DEVICE Slot load_slot(int i) const {
    if (!has_slot(i)) return {-1, kNoRow, 0};
    return {(p.slot_positions[request] + thread)[i * kThreads],
            (p.slot_rows[request] + thread)[i * kThreads],
            (p.slot_usage[request] + thread)[i * kThreads]};
  }

  HS_DEVICE void preload_slots() {
    newest_row = p.slot_rows[request][kSlots];
    if constexpr (kPreloadsSlots) {
      HS_UNROLL
      for (int i = 0; i < kOwnSlots; ++i) preloaded[i] = load_slot(i);
    }
  }

  HS_DEVICE Slot slot(int i) const { return kPreloadsSlots ? preloaded[i] : load_slot(i); }

  HS_DEVICE void clear_lds() {
    s.keys.clear();
    if (kNeedsRuns) s.runs.clear();
    HS_UNROLL
    for (int i = 0; i < kOwnColumns; ++i) s.rows[own_rank(i)] = kUnclaimed;
    HS_UNROLL
    for (int i = 0; i * kThreads < kWorthLevels; ++i) {
      if (strided(i) < kWorthLevels) s.idle_slots[strided(i)] = 0;
    }
    if (thread == 0) s.unserved = 0;
  }

  HS_DEVICE void serve_padding() {
    HS_UNROLL
    for (int i = 0; i < kOwnColumns; ++i) write_column(i, kNoRow);
    if (thread == 0) p.plan.counts[index] = 0;
  }

  // The whole sequence is in the buffer, with position n in slot n.
  HS_DEVICE void serve_resident() {
    const uint32_t end = length > 0 ? length : 0;
    int32_t rows[kOwnColumns];
    HS_UNROLL
    for (int i = 0; i < kOwnColumns; ++i) {
      rows[i] = uint32_t(position[i]) < end ? p.slot_rows[request][position[i]] : kNoRow;
    }
    barrier();
    count_unserved(end);
    HS_UNROLL
    for (int i = 0; i < kOwnColumns; ++i) write_column(i, rows[i]);
    barrier();
    report(0);
  }

  HS_DEVICE void count_unserved(uint32_t end) {
    uint32_t sum = 0;
    HS_UNROLL
    for (int i = 0; i < kOwnColumns; ++i) {
      if (has_column(i) && uint32_t(position[i]) >= end) sum += pack(1, position[i] != -1);
    }
    tally(&s.unserved, sum);
  }

  HS_DEVICE uint32_t key_in_runs(uint32_t position) const {
    const auto run = s.runs.find(position / 32);
    return run.is_member ? run.rank * 32 + position % 32 : kNoKey;
  }

  // Ranks the selected positions, all but the newest, and returns how many there are.
  HS_DEVICE int rank_selection() {
    // A length past the host table is a caller's mistake, but must not lead outside it.
    const uint32_t end = length < p.context ? length : p.context;
    newest = end == length ? end - 1 : end;
    count_unserved(end);
    if (end != length) newest_row = kNoRow;

    uint32_t key[kOwnColumns];
    HS_UNROLL
    for (int i = 0; i < kOwnColumns; ++i) key[i] = position[i];
    uses_runs = kNeedsRuns && newest > Keys::kCapacity;
    if (uses_runs) {
      HS_UNROLL
      for (int i = 0; i < kOwnColumns; ++i) {
        if (is_ranked(i)) s.runs.insert(key[i] / 32);
      }
      s.runs.seal();
      HS_UNROLL
      for (int i = 0; i < kOwnColumns; ++i) key[i] = key_in_runs(key[i]);
    }

    bool is_first[kOwnColumns];  // of the columns that repeat a position
    HS_UNROLL
    for (int i = 0; i < kOwnColumns; ++i) is_first[i] = is_ranked(i) && s.keys.insert(key[i]);
    const int selected = s.keys.seal();
    HS_UNROLL
    for (int i = 0; i < kOwnColumns; ++i) {
      rank[i] = s.keys.find(key[i]).rank;
      if (is_first[i]) s.positions[rank[i]] = position[i];
    }
    return selected;
  }

  HS_DEVICE bool is_ranked(int column) const { return uint32_t(position[column]) < newest; }

  // Each step runs over a few slots at once, so that their LDS accesses overlap.
  HS_DEVICE void claim_hits() {
    constexpr int kAtOnce = kPreloadsSlots ? kOwnSlots : 4;
    HS_UNROLL
    for (int first = 0; first < kOwnSlots; first += kAtOnce) {
      Slot slots[kAtOnce];
      typename Keys::Entry entries[kAtOnce];
      HS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) slots[i] = slot(first + i);
      if (uses_runs) {
        HS_UNROLL
        for (Slot& slot : slots) slot.position = key_in_runs(slot.position);
      }
      HS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) entries[i] = s.keys.find(slots[i].position);
      // If two slots held one position, only one would be a hit, so the counts always add up.
      int32_t claimed[kAtOnce];
      HS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        claimed[i] = entries[i].is_member ? lds_swap(&s.rows[entries[i].rank], slots[i].row) : 0;
      }
      HS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i < kOwnSlots) age_slot(first + i, slots[i].stored_usage, claimed[i] == kUnclaimed);
      }
    }
  }

  HS_DEVICE void age_slot(int i, uint32_t stored_usage, bool is_hit) {
    const Usage usage = Usage::decode(stored_usage, strided(i));
    worth[i] = usage.worth() | (is_hit || !has_slot(i) ? kWorthLevels : 0);
    if (worth[i] < kWorthLevels) lds_add(&s.idle_slots[worth[i]], 1);
    if (has_slot(i)) (p.slot_usage[request] + thread)[i * kThreads] = usage.after_step(is_hit).encode(strided(i));
  }

  // Returns how many of this thread's ranks miss.
  HS_DEVICE uint32_t find_misses(int selected) {
    HS_UNROLL
    for (int i = 0; i < kOwnColumns; ++i) {
      if ((own_rank(i) < selected) & (s.rows[own_rank(i)] == kUnclaimed)) missing |= 1u << i;
    }
    return popcount(missing);
  }

  HS_DEVICE void make_room(int selected, Sums misses) {
    list_misses(misses.before);
    const Cutoff cutoff = find_cutoff(s.idle_slots, kSlots - selected);
    const uint32_t begun = s.slot_scan.begin(sort_idle_slots(cutoff));
    barrier();
    Miss miss = look_up(thread, misses.total);  // the load passes while the slots are listed
    list_evicted(cutoff, s.slot_scan.finish(begun).before);
    barrier();
    for (uint32_t n = thread; n < misses.total; n += kThreads, miss = look_up(n, misses.total)) {
      assign(n, miss);
    }
    barrier();
  }

  HS_DEVICE void list_misses(int n) {
    HS_UNROLL
    for (int i = 0; i < kOwnColumns; ++i) {
      if (missing >> i & 1) s.missing_ranks[n++] = own_rank(i);
    }
  }

  HS_DEVICE Miss look_up(uint32_t n, uint32_t misses) const {
    if (n >= misses) return {};
    const int rank = s.missing_ranks[n];
    return {rank, s.positions[rank], p.host_rows[request][s.positions[rank]]};
  }

  // Returns (own slots below the cutoff, own slots at it).
  HS_DEVICE uint32_t sort_idle_slots(Cutoff cutoff) {
    HS_UNROLL
    for (int i = 0; i < kOwnSlots; ++i) {
      if (worth[i] < cutoff.level) below_cutoff |= 1u << i;
      if (worth[i] == cutoff.level) at_cutoff |= 1u << i;
    }
    return pack(popcount(below_cutoff), popcount(at_cutoff));
  }

  HS_DEVICE void list_evicted(Cutoff cutoff, uint32_t before) {
    int ties_to_keep = cutoff.ties_kept - high_of(before);
    int n = low_of(before) + (ties_to_keep < 0 ? -ties_to_keep : 0);
    if (ties_to_keep >= popcount(at_cutoff)) at_cutoff = 0;
    for (; ties_to_keep > 0 && at_cutoff != 0; --ties_to_keep) at_cutoff &= at_cutoff - 1;
    HS_UNROLL
    for (int i = 0; i < kOwnSlots; ++i) {
      if ((below_cutoff | at_cutoff) >> i & 1) s.evicted_slots[n++] = strided(i);
    }
  }

  // A position that never reached the host gets no row, rather than a stale one.
  HS_DEVICE void assign(int n, const Miss& miss) {
    const int slot = s.evicted_slots[n];
    const int32_t row = p.slot_rows[request][slot];
    const bool is_on_host = miss.host_row >= 0;
    s.rows[miss.rank] = is_on_host ? row : kNoRow;
    p.slot_positions[request][slot] = is_on_host ? miss.position : -1;
    p.slot_usage[request][slot] = Usage{Usage::kOneUse}.encode(slot);
    p.plan.host_rows[index][n] = miss.host_row;
    p.plan.device_rows[index][n] = row;
    if (!is_on_host) count(&p.counters[2], 1);
  }

  HS_DEVICE void answer() {
    HS_UNROLL
    for (int i = 0; i < kOwnColumns; ++i) {
      const int32_t unranked = uint32_t(position[i]) == newest ? newest_row : kNoRow;
      write_column(i, is_ranked(i) ? s.rows[rank[i]] : unranked);
    }
  }

  // The counters are all that workgroups share. Nothing reads them in this launch, so their atomics
  // need no ordering.
  HS_DEVICE void report(int misses) {
    if (thread != 0) return;
    p.plan.counts[index] = misses;
#ifndef HS_NO_COUNTERS
    count(&p.counters[0], kTopK - low_of(s.unserved) - misses);
    if (misses) count(&p.counters[1], misses);
    if (high_of(s.unserved)) count(&p.counters[2], high_of(s.unserved));
#endif
  }

  const ResolveParams& p;
  Lds& s;
  const int index, thread;  // the request's place in the batch, and ours in the workgroup
  int request;
  int64_t length;
  uint32_t newest;  // positions below it are ranked
  int32_t newest_row;
  bool uses_runs;

  int32_t position[kOwnColumns];  // by own column
  uint32_t rank[kOwnColumns];

  Slot preloaded[kOwnSlots];  // by own slot
  int worth[kOwnSlots];       // kWorthLevels or more for a slot that is in use
  uint32_t below_cutoff = 0, at_cutoff = 0;

  uint32_t missing = 0;  // a bit for each own rank
};

}  // namespace hisparse

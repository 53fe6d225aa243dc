// Swap-in for a chain of draft tokens: one pass over all that they select.
//
// A cached request keeps the drafts' own entries in the slots that follow its cache, and all
// earlier ones are on the host. The drafts' selections together would not fit the LDS, so the work
// takes two launches:
//
//   look_up  answers the hits, pins those in the window, and lists each missing position once;
//   place    evicts as many of the window's other slots, and answers the columns that missed.
//
// As in swap_in.cu, a request has one workgroup that only places, or several that also copy. Those
// all choose the same slots. They choose from the handover alone, so each may write its share of
// the tables without waiting for the others.
#include "look_up.h"

namespace hisparse {

// The places of the window that the misses take: the idle ones of least worth, and the first of
// those that are worth the same.
class Evictions {
  static constexpr int kOwnWords = (kWindowWords + kThreads - 1) / kThreads;
  static constexpr int kOwnPlaces = 4 * kOwnWords;
  static constexpr uint32_t kEachByte = 0x01010101;

 public:
  struct Lds {
    alignas(8) uint32_t idle_slots[kWorthLevels];
    Scan<kThreads> scan;
    uint32_t worths[kOwnWords * kThreads];  // a byte for each place
    uint16_t places[kColumns];              // by miss
  };

  HS_DEVICE Evictions(const Handover& handover, int index) : s(lds<Lds>()) {
    const uint8_t *const worths = handover.worths[index], *const pins = handover.pins[index];
    HS_UNROLL
    for (int i = 0; i < kOwnWords; ++i) {
      const int first = has_word(i) ? 4 * own_word(i) : 0;
      const uint32_t word = load_now(&worths[first]) | load_now(&pins[first]);
      words[i] = has_word(i) ? word : kKept * kEachByte;
    }
  }

  HS_DEVICE void await() {
    HS_UNROLL
    for (uint32_t& word : words) await_load(word);
  }

  // For the whole workgroup. There are enough: each column either pins a slot or needs one.
  HS_DEVICE void choose(int needed) {
    HS_UNROLL
    for (int i = 0; i * kThreads < kWorthLevels; ++i) {
      if (strided(i) < kWorthLevels) s.idle_slots[strided(i)] = 0;
    }
    HS_UNROLL
    for (int i = 0; i < kOwnWords; ++i) s.worths[own_word(i)] = words[i];
    barrier();
    if (needed == 0) return;
    HS_UNROLL
    for (int i = 0; i < kOwnPlaces; ++i) {
      if (worth(i) < kWorthLevels) lds_add(&s.idle_slots[worth(i)], 1);
    }
    barrier();
    list(needed, find_cutoff(s.idle_slots, needed));
    barrier();
    taken_end = turn_of(place_of(needed - 1)) + 1;
  }

  HS_DEVICE uint32_t place_of(uint32_t miss) const { return s.places[miss]; }
  HS_DEVICE bool is_taken(uint32_t place) const { return turn_of(place) < taken_end; }
  HS_DEVICE bool is_pinned(uint32_t place) const { return worth_at(place) & kKept; }

 private:
  static HS_DEVICE int own_word(int i) { return thread_index() * kOwnWords + i; }
  static HS_DEVICE bool has_word(int i) {
    return kOwnWords * kThreads == kWindowWords || own_word(i) < kWindowWords;
  }

  HS_DEVICE int worth(int i) const { return words[i / 4] >> i % 4 * 8 & 0xff; }
  HS_DEVICE uint32_t worth_at(uint32_t place) const {
    return s.worths[place / 4] >> place % 4 * 8 & 0xff;
  }
  HS_DEVICE uint32_t turn_of(uint32_t place) const { return pack(place, worth_at(place)); }

  // The top bit of each byte whose worth is below `level`.
  static HS_DEVICE uint32_t below(uint32_t word, int level) {
    return ~(word + (0x80 - level) * kEachByte) & 0x80 * kEachByte;
  }

  HS_DEVICE void list(int needed, int cutoff) {
    uint32_t lower[kOwnWords], level[kOwnWords], own = 0;  // below the cutoff, and at it
    HS_UNROLL
    for (int i = 0; i < kOwnWords; ++i) {
      lower[i] = below(words[i], cutoff);
      level[i] = below(words[i], cutoff + 1) ^ lower[i];
      own += pack(popcount(lower[i]), popcount(level[i]));
    }
    const uint32_t begun = s.scan.begin(own);
    barrier();
    const auto [before, total] = s.scan.finish(begun);
    hand_out(lower, low_of(before), needed);
    hand_out(level, low_of(total) + high_of(before), needed);
  }

  HS_DEVICE void hand_out(const uint32_t (&chosen)[kOwnWords], int miss, int needed) {
    HS_UNROLL
    for (int i = 0; i < kOwnWords; ++i) {
      for (uint32_t left = chosen[i]; (left != 0) & (miss < needed); left &= left - 1) {
        s.places[miss++] = 4 * own_word(i) + popcount(~left & (left - 1)) / 8;
      }
    }
  }

  Lds& s;
  uint32_t words[kOwnWords];
  uint32_t taken_end = 0;  // of the turns
};
static_assert(sizeof(Evictions::Lds) <= 64 * 1024, "gfx942's LDS");

// A cached request's tables and results, once its evictions are known. No word has two writers.
class Commit {
 public:
  HS_DEVICE Commit(const VerifyParams& params, const Evictions& evictions, int request,
                   Window window)
      : p(params.step),
        t(params.tables),
        evictions(evictions),
        index(group_index().y),
        request(request),
        rows(as_base(t.slot_rows[request])),
        window(window) {}

  // This thread's jobs are first, first + stride, ...
  HS_DEVICE void run(uint32_t misses, uint32_t first, uint32_t stride) const {
    uint32_t job = first;
    for (; job < kSlots; job += stride) age(job);
    if (misses == 0) return;
    for (job -= kSlots; job < kColumns; job += stride) answer(job);
    for (job -= kColumns; job < misses; job += stride) assign(job);
  }

  HS_DEVICE int32_t row_of(uint32_t miss) const { return rows[slot_of(miss)]; }

 private:
  HS_DEVICE uint32_t slot_of(uint32_t miss) const {
    return window.slot_at(evictions.place_of(miss));
  }

  HS_DEVICE void age(uint32_t place) const {
    if (evictions.is_taken(place)) return;
    const int32_t row = rows[window.slot_at(place)];
    const Tenant tenant = t.tenants[row];
    const bool was_used = evictions.is_pinned(place) | tenant.is_marked();
    t.usage[row] = Usage{t.usage[row]}.after_step(was_used).bits;
    if (tenant.is_marked()) t.tenants[row] = tenant.with_mark(false);
  }

  // The map's entry leads to the same slot before and after assign() has replaced it.
  HS_DEVICE void answer(uint32_t column) const {
    int32_t& result = p.selected_rows[index][column];
    if (result >= kNoRow) return;
    const uint32_t entry = load_now(&t.map[pending(result)]);
    result = rows[entry < kListed ? entry : slot_of(entry - kListed)];
  }

  HS_DEVICE void assign(uint32_t miss) const {
    const uint32_t slot = slot_of(miss), row = rows[slot];
    const uint32_t position = p.plan.device_rows[index][miss];
    t.map[map_index(t.map_pages[request][position / kMapPage], position)] = slot;
    t.tenants[row] = Tenant::of(position);
    t.usage[row] = Usage::kOneUse;
    p.plan.device_rows[index][miss] = row;
  }

  const Step& p;
  const PagedTables& t;
  const Evictions& evictions;
  const int index, request;
  const int32_t* const rows;
  const Window window;
};

// For one wave of each workgroup, behind a barrier that every thread reached with the handover in
// its registers. So the last to come here may clear it, and the ticket needs no ordering.
HS_DEVICE void close_handover(const VerifyParams& params, int index, int misses) {
  const Step& p = params.step;
  const uint32_t ticket = lane_index() == 0 ? add_one(&p.tickets[index]) : 0;
  if (broadcast(ticket, 0) + 1 != p.groups_per_request) return;
  auto* const pins = reinterpret_cast<uint32_t*>(params.handover.pins[index]);
  for (int word = lane_index(); word < kWindowWords; word += kWaveSize) pins[word] = 0;
  if (lane_index() != 0) return;
  p.tickets[index] = params.handover.misses[index] = 0;
  p.plan.counts[index] = misses;
  if (!p.counters || misses == 0) return;
  count(&p.counters[0], -misses);
  count(&p.counters[1], misses);
}

// At small batches the first waves copy, and the last half commit.
constexpr int kIdlestWave = kThreads / kWaveSize / 3;

HS_KERNEL(kLookUpThreads) look_up_kernel(const VerifyParams params) {
  if (group_index().x < kColumnGroups) return LookUp(params).run();
  note_window(params);
}

HS_KERNEL(kThreads) place_kernel(const VerifyParams params) {
  const Step& p = params.step;
  const int index = group_index().y, groups = p.groups_per_request;
  const uint32_t first = interleaved_thread(group_index().x, groups), stride = groups * kThreads;

  // All that the first host loads depend on comes in one trip to memory, needed or not.
  Pieces<1> early(p.pools, first, stride);
  const int64_t* const host_rows = p.plan.host_rows[index];
  uint32_t first_row = load_now(&host_rows[early.entry(0) < kColumns ? early.entry(0) : 0]);
  uint32_t misses = load_now(&params.handover.misses[index]);
  uint32_t size = load_now(&params.handover.sizes[index]);
  Evictions evictions(params.handover, index);
  const int request = p.requests[index], settled = p.lengths[index * kDrafts] - 1;
  // A wait for any of these after the host loads would be a wait for the host too.
  await_load(misses);
  await_load(first_row);
  await_load(size);
  evictions.await();

  // The first loads cross the link while the slots that will take them are chosen.
  const bool copies = p.pools.host != nullptr && early.remain(misses);
  if (copies) early.load(misses, [&](int) { return int32_t(first_row); });
  if (size == 0) {
    if (first == 0) p.plan.counts[index] = 0;
    return;
  }
  evictions.choose(misses);

  // From the last wave down, because the first ones are waiting for the host.
  const Commit commit(params, evictions, request, Window(size, settled));
  commit.run(misses, stride - 1 - first, stride);
  if (wave_index() == kIdlestWave) close_handover(params, index, misses);
  if (!copies) return;
  const auto device_row = [&](int miss) { return commit.row_of(miss); };
  early.store(misses, device_row);
  Pieces<4>(p.pools, first + stride, stride)
      .move_remaining(misses, [&](int miss) { return host_rows[miss]; }, device_row);
}

static int launch_verify(const VerifyParams& p, void* stream) {
  const int batch = p.step.batch;
  const bool may_miss = p.handover.misses != nullptr;
  const Grid lookers{kColumnGroups + (may_miss ? kWindowGroups : 0), batch};
  const int status = launch<look_up_kernel>(lookers, kLookUpThreads, stream, p);
  if (status != 0 || !may_miss) return status;
  const Grid placers{int(p.step.groups_per_request), batch};
  return launch<place_kernel, Evictions::Lds>(placers, kThreads, stream, p);
}

}  // namespace hisparse

HS_ENTRY(verify, hisparse::VerifyParams, hisparse::launch_verify)

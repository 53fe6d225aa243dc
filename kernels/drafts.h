// What the two launches of a verification's swap-in share. verify.cu says how they work together.
#pragma once

#include "eviction.h"
#include "paged_tables.h"
#include "shape.h"
#include "step.h"

namespace hisparse {

constexpr int kDrafts = HS_DRAFTS, kColumns = kDrafts * kTopK;
static_assert(kSlots >= kColumns, "the window has a slot for every row that the drafts can select");

// What the first launch leaves for the second, by request. A byte stands for a slot of the window.
struct Handover {
  uint32_t* misses;       // their number; zero between swap-ins, and null if every request is whole
  uint32_t* sizes;        // of the cache; zero for padding and whole requests
  Table<uint8_t> worths;  // before this step
  Table<uint8_t> pins;    // kKept if a draft reads the slot; zero between swap-ins
  HS_FIELDS(misses, sizes, worths, pins)
};
constexpr int kWindowWords = (kSlots + 3) / 4;
constexpr uint32_t kKept = kWorthLevels;  // a bit above every worth

// The step has kColumns columns for each request, draft after draft, and kDrafts lengths.
struct VerifyParams {
  Step step;
  PagedTables tables;
  Handover handover;
  HS_FIELDS(step, tables, handover)
};

// Between the launches, the map and the results hold two things that they never do otherwise.
// A map entry from kListed on: the position is a miss, and the rest is its number.
constexpr uint32_t kListed = 1u << 31;
// A result below kNoRow: the row will be found through this entry of the map. Its own inverse.
HS_DEVICE int32_t pending(int32_t index) { return -2 - index; }

// The kSlots slots of a cache that a step ages and evicts from, numbered from 0 as `place`.
// They are runs at even distances, so slots that have just joined fill as fast as there are misses.
class Window {
  static constexpr uint32_t kRun = 64, kRuns = (kSlots + kRun - 1) / kRun;
  static constexpr uint32_t kGoldenRatio = 2654435769u;  // its fraction, in 32 bits

 public:
  // A sequence may grow by the same number in every step. A window that moved in proportion
  // would then keep returning to the same slots.
  HS_DEVICE Window(uint32_t size, uint32_t length)
      : size(size),
        start(uint32_t(uint64_t{length * kGoldenRatio} * size >> 32) / kRun * kRun),
        period(kRun + (size - kSlots) / kRuns) {}

  HS_DEVICE uint32_t slot_at(uint32_t place) const {
    const uint32_t slot = start + place / kRun * period + place % kRun;
    return slot < size ? slot : slot - size;
  }

  // kSlots or more for a slot outside the window.
  HS_DEVICE uint32_t place_of(uint32_t slot) const {
    const uint32_t offset = slot >= start ? slot - start : slot + size - start;
    return offset % period < kRun ? offset / period * kRun + offset % period : kSlots;
  }

 private:
  const uint32_t size, start, period;
};

}  // namespace hisparse

// Turns a prefill's selected logical slots into device slots, in one pass of 32-bit words.
#include "entry.h"

namespace hisparse {

constexpr int kThreads = 256, kOwnSlots = 4;

struct TranslateParams {
  const int64_t* mapping;
  int64_t mapping_size;
  const int32_t* logical_slots;
  int32_t* device_slots;
  int64_t count;
  HS_FIELDS(mapping, mapping_size, logical_slots, device_slots, count)
};

// In stages and without a branch around a load, so that a thread's loads overlap.
HS_KERNEL(kThreads) translate_kernel(const TranslateParams p) {
  const int64_t first = int64_t{group_index().x} * kThreads * kOwnSlots + thread_index();
  const auto has_slot = [&](int i) { return first + i * kThreads < p.count; };
  uint32_t logical[kOwnSlots], device[kOwnSlots];
  HS_UNROLL
  for (int i = 0; i < kOwnSlots; ++i) {
    logical[i] = load_now(&p.logical_slots[has_slot(i) ? first + i * kThreads : 0]);
  }
  // Padding is negative, and compares as a huge slot.
  const auto is_mapped = [&](int i) { return logical[i] < p.mapping_size; };
  HS_UNROLL
  for (int i = 0; i < kOwnSlots; ++i)
    device[i] = load_now(&p.mapping[is_mapped(i) ? logical[i] : 0]);
  HS_UNROLL
  for (int i = 0; i < kOwnSlots; ++i) {
    if (has_slot(i)) p.device_slots[first + i * kThreads] = is_mapped(i) ? device[i] : -1;
  }
}

static int launch_translate(const TranslateParams& p, void* stream) {
  const int groups = (p.count + kThreads * kOwnSlots - 1) / (kThreads * kOwnSlots);
  return launch<translate_kernel>({groups, 1}, kThreads, stream, p);
}

}  // namespace hisparse

HS_ENTRY(translate, hisparse::TranslateParams, hisparse::launch_translate)

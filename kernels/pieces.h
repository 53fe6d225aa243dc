// Moves a list of rows from host memory to the device, in 16-byte pieces dealt out to threads.
//
// The link has microseconds of latency, so speed is a matter of loads in flight: load() issues
// several, and nothing waits for them before store().
#pragma once

#include "fields.h"
#include "rows.h"

namespace hisparse {

struct Pools {
  const char* host;  // as the device addresses it
  char* device;
  HS_FIELDS(host, device)
};

template <int kInFlight>
class Pieces {
  // A row is dealt out as the whole 128-byte lines that it can touch, so that eight neighbouring
  // lanes read one line, and the link carries no line in two requests.
  static constexpr int kLine = 8;
  static constexpr int kAlignment = (Rows::kPieces | kLine) & -(Rows::kPieces | kLine);
  static constexpr int kSpan = (Rows::kPieces + 2 * kLine - kAlignment - 1) / kLine * kLine;

 public:
  // This thread's pieces are first, first + stride, ...
  HS_DEVICE Pieces(Pools pools, uint32_t first, uint32_t stride)
      : pools(pools), first(first), stride(stride) {}

  HS_DEVICE bool remain(uint32_t rows) const { return first < rows * kSpan; }

  // The place in the list of this thread's i-th next piece.
  HS_DEVICE uint32_t entry(int i) const { return (first + i * stride) / kSpan; }

  // Needs remain(rows). `host_row(n)` is the list's n-th source; a negative one is skipped.
  template <class HostRow>
  HS_DEVICE void load(uint32_t rows, HostRow host_row) {
    int64_t from[kInFlight];
    HS_UNROLL
    for (int i = 0; i < kInFlight; ++i) from[i] = host_row(entry(i) < rows ? entry(i) : 0);
    // An unwanted load goes to device memory instead. With a branch around it, AMD's compiler waits
    // for one load before it issues the next.
    HS_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t offset = Rows::body(from[i]);
      piece[i] = (first + i * stride) % kSpan - uint32_t(offset) / 16 % kLine;
      if (entry(i) >= rows || from[i] < 0) piece[i] = Rows::kPieces;
      const char* source = is_wanted(i) ? pools.host + offset + 16 * piece[i] : pools.device;
      body[i] = load_once(reinterpret_cast<const Bytes16*>(source));
      if constexpr (Rows::kHasTail) {
        source = piece[i] == 0 ? pools.host + Rows::tail(from[i]) : pools.device;
        tail[i] = load_once(reinterpret_cast<const Tail*>(source));
      }
    }
  }

  // Stores what load() fetched for the first `rows` entries, and moves on to the next pieces.
  template <class DeviceRow>
  HS_DEVICE void store(uint32_t rows, DeviceRow device_row) {
    int32_t to[kInFlight];
    HS_UNROLL
    for (int i = 0; i < kInFlight; ++i) to[i] = entry(i) < rows ? device_row(entry(i)) : -1;
    HS_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (!is_wanted(i) || to[i] < 0) continue;
      reinterpret_cast<Bytes16*>(pools.device + Rows::body(to[i]))[piece[i]] = body[i];
      if (Rows::kHasTail && piece[i] == 0)
        *reinterpret_cast<Tail*>(pools.device + Rows::tail(to[i])) = tail[i];
    }
    first += kInFlight * stride;
  }

  template <class HostRow, class DeviceRow>
  HS_DEVICE void move_remaining(uint32_t rows, HostRow host_row, DeviceRow device_row) {
    while (remain(rows)) {
      load(rows, host_row);
      store(rows, device_row);
    }
  }

 private:
  using Tail = unsigned long long;

  HS_DEVICE bool is_wanted(int i) const { return piece[i] < Rows::kPieces; }

  const Pools pools;
  uint32_t first;
  const uint32_t stride;
  uint32_t piece[kInFlight];  // within its row
  Bytes16 body[kInFlight];
  Tail tail[kInFlight];
};

// This thread's place among `groups` workgroups. Their waves alternate, so that even a short list
// is spread over all of them.
HS_DEVICE uint32_t interleaved_thread(int group, int groups) {
  return (wave_index() * groups + group) * kWaveSize + lane_index();
}

}  // namespace hisparse

// Copies the rows of a plan from host memory to the device.
//
// The link has microseconds of latency, so speed is a matter of loads in flight. A request's rows are
// flattened into 16-byte pieces and dealt out to a row of the grid, and a thread issues several loads
// before it stores any.
#include "plan.h"
#include "rows.h"

namespace hisparse {

#ifndef HS_IN_FLIGHT
#define HS_IN_FLIGHT 4
#endif
#ifndef HS_ALIGN
#define HS_ALIGN 0
#endif
constexpr int kInFlight = HS_IN_FLIGHT;
constexpr int kSlack = HS_ALIGN ? (128 - (Rows::kPieces * 16 & -(Rows::kPieces * 16) & 127)) % 128 / 16 : 0;
constexpr int kSpan = HS_ALIGN ? (Rows::kPieces + kSlack + 7) / 8 * 8 : Rows::kPieces;

struct FetchParams {
  Plan plan;
  const int32_t* real_batch;  // the rows from here on are padding; null if there is none
  const char* host;           // as the device addresses it
  char* device;
  int64_t batch;
  int64_t groups_per_request, requests_at_once, threads;
};

// Moves pieces first, first + stride, ... of one request.
HS_DEVICE void move_pieces(const FetchParams& p, int request, uint32_t first, uint32_t stride, uint32_t rows) {
  int64_t from[kInFlight];
  int32_t to[kInFlight];
  // Entries past the count are read and dropped, so that these loads need not wait for it.
  HS_UNROLL
  for (int i = 0; i < kInFlight; ++i) {
    const uint32_t entry = (first + i * stride) / kSpan;
    const uint32_t safe_entry = entry < p.plan.capacity ? entry : 0;
    from[i] = p.plan.host_rows[request][safe_entry];
    to[i] = p.plan.device_rows[request][safe_entry];
  }
  int piece[kInFlight];
  bool wanted[kInFlight];
  HS_UNROLL
  for (int i = 0; i < kInFlight; ++i) {
    piece[i] = (first + i * stride) % kSpan - (HS_ALIGN ? int(Rows::body(from[i]) & 127) / 16 : 0);
    wanted[i] = ((first + i * stride) / kSpan < rows) & (from[i] >= 0) & (to[i] >= 0) & (uint32_t(piece[i]) < Rows::kPieces);
  }
  if (first >= rows * kSpan) return;
  // An unwanted load goes to device memory. A branch around it would make AMD's compiler wait for
  // one load before it issues the next.
  Bytes16 body[kInFlight];
  unsigned long long tail[kInFlight];
  HS_UNROLL
  for (int i = 0; i < kInFlight; ++i) {
    const char* source = wanted[i] ? p.host + Rows::body(from[i]) + 16 * piece[i] : p.device;
    body[i] = load_once(reinterpret_cast<const Bytes16*>(source));
    if constexpr (Rows::kHasTail) {
      source = wanted[i] && piece[i] == 0 ? p.host + Rows::tail(from[i]) : p.device;
      tail[i] = load_once(reinterpret_cast<const unsigned long long*>(source));
    }
  }
  HS_UNROLL
  for (int i = 0; i < kInFlight; ++i) {
    if (!wanted[i]) continue;
    reinterpret_cast<Bytes16*>(p.device + Rows::body(to[i]))[piece[i]] = body[i];
    if (Rows::kHasTail && piece[i] == 0)
      *reinterpret_cast<unsigned long long*>(p.device + Rows::tail(to[i])) = tail[i];
  }
}

HS_KERNEL(1024) fetch_kernel(const FetchParams p) {
#if defined(HS_PDL_WAIT) && defined(__CUDACC__)
  cudaGridDependencySynchronize();
#endif
  const int real_batch = p.real_batch ? *p.real_batch : p.batch;
  const uint32_t stride = grid().x * p.threads;
  for (int request = group_index().y; request < p.batch; request += grid().y) {
    const int planned = p.plan.counts[request];
    const uint32_t rows = request < real_batch && planned > 0 ? planned : 0;
    uint32_t first = group_index().x * p.threads + thread_index();
    do {
      move_pieces(p, request, first, stride, rows);
      first += kInFlight * stride;
    } while (first < rows * kSpan);
  }
}

static int launch_fetch(const FetchParams& p, void* stream) {
  return launch<fetch_kernel>({int(p.groups_per_request), int(p.requests_at_once)}, p.threads, stream, p);
}

}  // namespace hisparse

HS_ENTRY(fetch, hisparse::FetchParams, hisparse::launch_fetch)

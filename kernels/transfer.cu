// Copies rows between two pools, for all layers. Either pool may be in host memory.
#include "entry.h"
#include "rows.h"

namespace hisparse {

constexpr int kThreads = 64;

struct TransferParams {
  const char* const* sources;  // by layer, as the device addresses them
  char* const* destinations;
  Indices source_rows, destination_rows;
  int64_t row_count, layer_count;
};

// One workgroup for each row and layer.
HS_KERNEL(kThreads) transfer_kernel(const TransferParams p) {
  const int64_t from = p.source_rows[group_index().x], to = p.destination_rows[group_index().x];
  const char* source = p.sources[group_index().y];
  char* destination = p.destinations[group_index().y];

  const auto* pieces = reinterpret_cast<const Bytes16*>(source + Rows::body(from));
  auto* copies = reinterpret_cast<Bytes16*>(destination + Rows::body(to));
  for (int i = thread_index(); i < Rows::kPieces; i += kThreads) copies[i] = pieces[i];
  if (Rows::kHasTail && thread_index() == 0) {
    *reinterpret_cast<uint64_t*>(destination + Rows::tail(to)) =
        *reinterpret_cast<const uint64_t*>(source + Rows::tail(from));
  }
}

static int launch_transfer(const TransferParams& p, void* stream) {
  return launch<transfer_kernel>({int(p.row_count), int(p.layer_count)}, kThreads, stream, p);
}

}  // namespace hisparse

HS_ENTRY(transfer, hisparse::TransferParams, hisparse::launch_transfer)

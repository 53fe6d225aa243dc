// Copies the entry that each request's last forward wrote from its buffer to host memory.
#include "entry.h"
#include "per_request.h"
#include "rows.h"

namespace hisparse {

constexpr int kThreads = 64;

struct Layer {
  const char* device;
  char* host;  // as the device addresses it
};

struct BackupParams {
  Table<const int64_t> host_slots, buffer_slots;  // by request row
  const Layer* layers;
  int64_t layer_count;
  int64_t newest_column;  // where the buffer keeps the newest entry of a long request
  int64_t first, count;   // the part of the batch that this launch serves
  Entry entries[kRequestsPerLaunch];
};

// One workgroup for each request and layer.
HS_KERNEL(kThreads) backup_kernel(const BackupParams p) {
  const int64_t row = p.entries[group_index().x].row;
  const int64_t position = p.entries[group_index().x].position;
  const int64_t from = p.buffer_slots[row][position < p.newest_column ? position : p.newest_column];
  const int64_t to = p.host_slots[row][position];
  const Layer layer = p.layers[group_index().y];
  copy_row(layer.device, from, layer.host, to, kThreads);
}

static int launch_backup(const BackupParams& p, void* stream) {
  return launch<backup_kernel>({int(p.count), int(p.layer_count)}, kThreads, stream, p);
}

}  // namespace hisparse

HS_ENTRY(back_up, hisparse::BackupParams, hisparse::launch_backup)

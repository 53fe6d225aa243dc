// Entry point of the resolve step, for the shape that the build chose.
#include "resolve.h"

namespace hisparse {

using BuiltResolver = Resolver<HS_TOP_K, HS_SLOTS, HS_CONTEXT, HS_THREADS>;

struct ResolveLaunch {
  ResolveParams params;
  int64_t batch;
};

HS_KERNEL(HS_THREADS) resolve_kernel(const ResolveParams params) {
#if defined(HS_PDL_GO) && defined(__CUDACC__)
  cudaTriggerProgrammaticLaunchCompletion();
#endif
 BuiltResolver(params).run(); }

static int launch_resolve(const ResolveLaunch& what, void* stream) {
  return launch<resolve_kernel, BuiltResolver::Lds>({int(what.batch), 1}, HS_THREADS, stream, what.params);
}

}  // namespace hisparse

HS_ENTRY(resolve, hisparse::ResolveLaunch, hisparse::launch_resolve)

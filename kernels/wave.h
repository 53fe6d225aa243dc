// The only file that tells HIP, CUDA and the CPU apart. Kernels are written against what it
// defines:
//
//   kWaveSize, LaneMask       the wave's width, and one bit for each lane
//   thread_index()            within the workgroup
//   group_index(), grid()     the workgroup's place in a two-dimensional grid, and the grid's size
//   barrier()                 the whole workgroup; orders its LDS and global accesses
//   ballot(), shuffle*()      the whole wave must take part
//   lds<T>()                  the workgroup's one uninitialised T
//   lds_or(), lds_add()       atomic within the workgroup
//   count()                   relaxed atomic add across the device
//   take_ticket()             atomic increment that acquires and releases across the device
//   await_load()              waits for the load that gave a value
//   load_once()               a load that should not displace cached data
//   launch<kernel, ...>()     enqueue; returns 0 or a status for status_text()
#pragma once

#include <cstdint>
#include <type_traits>

#if defined(__HIPCC__)
#include <hip/hip_runtime.h>
#elif defined(__CUDACC__)
#include <cuda_runtime.h>
#else
#define HS_CPU
#include "cpu/workgroup.h"
#endif

#define HS_EXPORT extern "C" __attribute__((visibility("default")))

#ifdef HS_CPU
#define HS_DEVICE inline
#define HS_KERNEL(threads) static void
#define HS_UNROLL
#else
#define HS_DEVICE __device__ __forceinline__
#define HS_KERNEL(threads) static __global__ __launch_bounds__(threads) void
#define HS_UNROLL _Pragma("unroll")
#endif

namespace hisparse {

using LaneMask = uint64_t;

struct Grid {
  int x, y;
};

struct NoLds {};

#if defined(__HIPCC__)

// CDNA is gfx9 and has 64 lanes; RDNA compiles to 32. The host pass never uses the width.
#if defined(__GFX9__) || !defined(__HIP_DEVICE_COMPILE__)
constexpr int kWaveSize = 64;
#else
constexpr int kWaveSize = 32;
#endif

using Bytes16 = uint32_t __attribute__((ext_vector_type(4)));

HS_DEVICE LaneMask ballot(bool vote) { return __ballot(vote); }
HS_DEVICE uint32_t shuffle(uint32_t value, int lane) { return __shfl(value, lane); }
HS_DEVICE uint32_t shuffle_up(uint32_t value, int by) { return __shfl_up(value, by); }

// A barrier here does not wait for loads in flight, and the compiler would wait only at first use.
HS_DEVICE void await_load(uint32_t& value) { asm volatile("" : "+v"(value)::"memory"); }

// Agent scope, because each of the card's dies has an L2 of its own.
HS_DEVICE uint32_t take_ticket(uint32_t* counter) {
  return __hip_atomic_fetch_add(counter, 1u, __ATOMIC_ACQ_REL, __HIP_MEMORY_SCOPE_AGENT);
}

template <class T>
HS_DEVICE T load_once(const T* from) {
  return __builtin_nontemporal_load(from);
}

template <class T>
HS_DEVICE T& lds() {
  __shared__ T memory;
  return memory;
}

template <auto kernel, class Lds = NoLds, class Params>
int launch(Grid groups, int threads, void* stream, Params params) {
  void* arguments[] = {&params};
  return hipLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(groups.x, groups.y),
                         dim3(threads), arguments, 0, static_cast<hipStream_t>(stream));
}

inline const char* status_text(int status) { return hipGetErrorString(hipError_t(status)); }

inline int device_address(void* host, void** device) {
  const int status = hipHostGetDevicePointer(device, host, 0);
  if (status != 0) (void)hipGetLastError();  // or torch would report it as its own
  return status;
}

#elif defined(__CUDACC__)

constexpr int kWaveSize = 32;

using Bytes16 = uint4;

HS_DEVICE LaneMask ballot(bool vote) { return __ballot_sync(~0u, vote); }
HS_DEVICE uint32_t shuffle(uint32_t value, int lane) { return __shfl_sync(~0u, value, lane); }
HS_DEVICE uint32_t shuffle_up(uint32_t value, int by) { return __shfl_up_sync(~0u, value, by); }

HS_DEVICE void await_load(uint32_t&) {}  // a barrier already orders it

HS_DEVICE uint32_t take_ticket(uint32_t* counter) {
  uint32_t ticket;
  asm volatile("atom.acq_rel.gpu.add.u32 %0, [%1], 1;" : "=r"(ticket) : "l"(counter) : "memory");
  return ticket;
}

template <class T>
HS_DEVICE T load_once(const T* from) {
  return __ldcs(from);
}

// Dynamic, because CUDA caps static shared memory at 48 KiB.
template <class T>
HS_DEVICE T& lds() {
  extern __shared__ uint4 memory[];
  return *reinterpret_cast<T*>(memory);
}

template <auto kernel, class Lds = NoLds, class Params>
int launch(Grid groups, int threads, void* stream, Params params) {
  constexpr int kBytes = std::is_empty_v<Lds> ? 0 : sizeof(Lds);
  const auto* entry = reinterpret_cast<const void*>(kernel);
  if constexpr (kBytes > 48 * 1024) {
    if (int status =
            cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes))
      return status;
  }
  void* arguments[] = {&params};
  return cudaLaunchKernel(entry, dim3(groups.x, groups.y), dim3(threads), arguments, kBytes,
                          static_cast<cudaStream_t>(stream));
}

inline const char* status_text(int status) { return cudaGetErrorString(cudaError_t(status)); }

inline int device_address(void* host, void** device) {
  const int status = cudaHostGetDevicePointer(device, host, 0);
  if (status != 0) cudaGetLastError();  // or torch would report it as its own
  return status;
}

#else

constexpr int kWaveSize = cpu::kLanes;

struct alignas(16) Bytes16 {
  uint32_t words[4];
};

inline int thread_index() { return cpu::workgroup().thread(); }
inline Grid group_index() { return {cpu::workgroup().x, cpu::workgroup().y}; }
inline Grid grid() { return {cpu::workgroup().columns, cpu::workgroup().rows}; }
inline void barrier() { cpu::workgroup().barrier(); }
inline uint32_t shuffle(uint32_t value, int lane) { return cpu::workgroup().share(value)[lane]; }
inline int popcount(uint32_t bits) { return __builtin_popcount(bits); }
inline int popcount(LaneMask bits) { return __builtin_popcountll(bits); }
inline int leading_zeros(uint32_t bits) { return __builtin_clz(bits); }
inline void await_load(uint32_t&) {}
inline uint32_t take_ticket(uint32_t* counter) { return (*counter)++; }
inline void count(int64_t* counter, int amount) { *counter += amount; }

inline uint32_t shuffle_up(uint32_t value, int by) {
  const int lane = thread_index() % kWaveSize;
  return shuffle(value, lane >= by ? lane - by : lane);
}

inline LaneMask ballot(bool vote) {
  const uint32_t* votes = cpu::workgroup().share(vote);
  LaneMask mask = 0;
  for (int lane = 0; lane < kWaveSize; ++lane) mask |= LaneMask{votes[lane]} << lane;
  return mask;
}

// Lanes are fibers of one thread, so plain accesses are atomic.
inline uint32_t lds_or(uint32_t* word, uint32_t bits) { return std::exchange(*word, *word | bits); }
inline uint32_t lds_add(uint32_t* word, uint32_t by) { return std::exchange(*word, *word + by); }

template <class T>
T load_once(const T* from) {
  return *from;
}

template <class T>
T& lds() {
  return *static_cast<T*>(cpu::workgroup().lds());
}

template <auto kernel, class Lds = NoLds, class Params>
int launch(Grid groups, int threads, void*, Params params) {
  return cpu::workgroup().run_grid(groups.x, groups.y, threads, sizeof(Lds),
                                   [&] { kernel(params); })
             ? 0
             : 1;
}

inline const char* status_text(int) { return "lanes diverged at a barrier or a wave operation"; }

inline int device_address(void* host, void** device) {
  *device = host;
  return 0;
}

#endif

#ifndef HS_CPU  // HIP and CUDA spell these alike

HS_DEVICE int thread_index() { return threadIdx.x; }
HS_DEVICE Grid group_index() { return {int(blockIdx.x), int(blockIdx.y)}; }
HS_DEVICE Grid grid() { return {int(gridDim.x), int(gridDim.y)}; }
HS_DEVICE void barrier() { __syncthreads(); }
HS_DEVICE int popcount(uint32_t bits) { return __popc(bits); }
HS_DEVICE int popcount(LaneMask bits) { return __popcll(bits); }
HS_DEVICE int leading_zeros(uint32_t bits) { return __clz(bits); }
HS_DEVICE uint32_t lds_or(uint32_t* word, uint32_t bits) { return atomicOr(word, bits); }
HS_DEVICE uint32_t lds_add(uint32_t* word, uint32_t by) { return atomicAdd(word, by); }

HS_DEVICE void count(int64_t* counter, int amount) {
  atomicAdd(reinterpret_cast<unsigned long long*>(counter),
            static_cast<unsigned long long>(amount));
}

#endif

HS_DEVICE int lane_index() { return unsigned(thread_index()) % kWaveSize; }
HS_DEVICE int wave_index() { return unsigned(thread_index()) / kWaveSize; }

}  // namespace hisparse

// The only file that tells HIP, CUDA and the CPU apart. Kernels are written against what it
// defines:
//
//   kWaveSize, LaneMask       the wave's width, and one bit for each lane
//   kBranchesStall            whether a branch around an access keeps it from overlapping the next
//   thread_index()            within the workgroup
//   group_index()             the workgroup's place in a two-dimensional grid
//   barrier()                 the whole workgroup; orders its LDS and global accesses
//   ballot(), broadcast(),    the whole wave must take part, and name the same lane
//   wave_running_sum()
//   lds<T>()                  the workgroup's one uninitialised T
//   lds_or(), lds_add()       atomic within the workgroup
//   count()                   relaxed atomic add across the device
//   add_one(), raise_to()     relaxed atomics across the device that return the word's last value
//   take_ticket()             atomic increment that acquires and releases across the device
//   load_now()                a load that the compiler may not put off until its value is needed
//   as_base()                 a device address unchanged, so that indexing it takes one instruction
//   await_load()              waits for the load that gave a value
//   after_reading()           an int unchanged, once the given kernel arguments have been read
//   in_each_lane()            an index unchanged, so that every lane loads from it for itself
//   afresh()                  an int unchanged, so that what follows from it is worked out again
//   load_or()                 a word that the launch leaves alone, or a fallback for null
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
#define HS_NO_UNROLL
#else
#define HS_DEVICE __device__ __forceinline__
#define HS_KERNEL(threads) static __global__ __launch_bounds__(threads) void
#define HS_UNROLL _Pragma("unroll")
#define HS_NO_UNROLL _Pragma("unroll 1")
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

constexpr bool kBranchesStall = true;

using Bytes16 = uint32_t __attribute__((ext_vector_type(4)));

HS_DEVICE LaneMask ballot(bool vote) { return __ballot(vote); }
HS_DEVICE uint32_t broadcast(uint32_t value, int lane) {
  return __builtin_amdgcn_readlane(value, lane);
}
HS_DEVICE uint32_t shuffle_up(uint32_t value, int by) { return __shfl_up(value, by); }

// DPP reads another lane's register within the addition, where a shuffle goes through the LDS.
// Lanes outside the rows of 16 that `kRows` names, or with no such neighbour, get 0.
template <int kControl, int kRows = 0b1111>
HS_DEVICE uint32_t neighbours(uint32_t value) {
  return __builtin_amdgcn_update_dpp(0u, value, kControl, kRows, 0b1111, false);
}

// A barrier here does not wait for loads in flight, and the compiler would wait only at first use.
HS_DEVICE void await_load(uint32_t& value) { asm volatile("" : "+v"(value)::"memory"); }

// The compiler leaves an argument unread until a branch needs it, and then waits for memory again.
// Naming them all here would run out of scalar registers.
template <class First, class... Rest>
HS_DEVICE int after_reading(int value, First first, Rest... rest) {
  asm("" : "+s"(value) : "s"(first));
  if constexpr (sizeof...(rest) > 0) value = after_reading(value, rest...);
  return value;
}

// A load that the wave shares is a scalar one, which the next wait for the LDS would wait for too.
HS_DEVICE int in_each_lane(int value) {
  asm("" : "+v"(value));
  return value;
}

// The compiler would rather keep a result in registers, such as a load's 64-bit address until the
// store to the same place. For every slot of a thread, that adds up to scratch memory.
HS_DEVICE int afresh(int value) { return in_each_lane(value); }

// Behind a branch, the load would be waited for at once. The arguments are always there to be read.
HS_DEVICE int32_t load_or(const int32_t* from, int32_t fallback) {
  using Constant = const __attribute__((address_space(4))) int32_t*;
  const int32_t loaded =
      *(from ? Constant(from) : Constant(__builtin_amdgcn_kernarg_segment_ptr()));
  return from ? loaded : fallback;
}

// Agent scope, because each of the card's dies has an L2 of its own.
HS_DEVICE uint32_t take_ticket(uint32_t* counter) {
  return __hip_atomic_fetch_add(counter, 1u, __ATOMIC_ACQ_REL, __HIP_MEMORY_SCOPE_AGENT);
}

HS_DEVICE uint32_t load_now(const void* word) {
  return __hip_atomic_load(static_cast<const uint32_t*>(word), __ATOMIC_RELAXED,
                           __HIP_MEMORY_SCOPE_WAVEFRONT);
}

template <class T>
HS_DEVICE T* as_base(T* address) {
  return address;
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
constexpr bool kBranchesStall = false;

using Bytes16 = uint4;

HS_DEVICE LaneMask ballot(bool vote) { return __ballot_sync(~0u, vote); }
HS_DEVICE uint32_t broadcast(uint32_t value, int lane) { return __shfl_sync(~0u, value, lane); }
HS_DEVICE uint32_t shuffle_up(uint32_t value, int by) { return __shfl_up_sync(~0u, value, by); }

// A barrier orders the load without waiting for it. But loads share six counters, so a later wait
// may be one for the host link too. Only an effect keeps this use alive, and a profiler's event is
// the most harmless.
HS_DEVICE void await_load(uint32_t& value) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %0, 0xffff; @p pmevent 0; }" ::"r"(value));
}

HS_DEVICE uint32_t take_ticket(uint32_t* counter) {
  uint32_t ticket;
  asm volatile("atom.acq_rel.gpu.add.u32 %0, [%1], 1;" : "=r"(ticket) : "l"(counter) : "memory");
  return ticket;
}

HS_DEVICE uint32_t load_now(const void* word) {
  uint32_t value;
  asm volatile("ld.relaxed.cta.global.u32 %0, [%1];" : "=r"(value) : "l"(word));
  return value;
}

// Otherwise the compiler takes the sum apart, and adds the row's offset anew to every index.
template <class T>
HS_DEVICE T* as_base(T* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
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
constexpr bool kBranchesStall = kWaveSize == 64;  // so that both forms are tested

struct alignas(16) Bytes16 {
  uint32_t words[4];
};

inline int thread_index() { return cpu::workgroup().thread(); }
inline Grid group_index() { return {cpu::workgroup().x, cpu::workgroup().y}; }
inline void barrier() { cpu::workgroup().barrier(); }
inline uint32_t broadcast(uint32_t value, int lane) { return cpu::workgroup().share(value)[lane]; }
inline int popcount(uint32_t bits) { return __builtin_popcount(bits); }
inline int popcount(LaneMask bits) { return __builtin_popcountll(bits); }
inline int leading_zeros(uint32_t bits) { return __builtin_clz(bits); }
inline void await_load(uint32_t&) {}
inline uint32_t take_ticket(uint32_t* counter) { return (*counter)++; }
inline void count(int64_t* counter, int amount) { *counter += amount; }
inline uint32_t add_one(uint32_t* word) { return (*word)++; }
inline uint32_t raise_to(uint32_t* word, uint32_t least) {
  return std::exchange(*word, *word < least ? least : *word);
}

inline uint32_t shuffle_up(uint32_t value, int by) {
  const int lane = thread_index() % kWaveSize;
  return cpu::workgroup().share(value)[lane >= by ? lane - by : lane];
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

inline uint32_t load_now(const void* word) { return *static_cast<const uint32_t*>(word); }

template <class T>
T* as_base(T* address) {
  return address;
}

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
HS_DEVICE void barrier() { __syncthreads(); }
HS_DEVICE int popcount(uint32_t bits) { return __popc(bits); }
HS_DEVICE int popcount(LaneMask bits) { return __popcll(bits); }
HS_DEVICE int leading_zeros(uint32_t bits) { return __clz(bits); }
HS_DEVICE uint32_t lds_or(uint32_t* word, uint32_t bits) { return atomicOr(word, bits); }
HS_DEVICE uint32_t lds_add(uint32_t* word, uint32_t by) { return atomicAdd(word, by); }
HS_DEVICE uint32_t add_one(uint32_t* word) { return atomicAdd(word, 1u); }
HS_DEVICE uint32_t raise_to(uint32_t* word, uint32_t least) { return atomicMax(word, least); }

HS_DEVICE void count(int64_t* counter, int amount) {
  atomicAdd(reinterpret_cast<unsigned long long*>(counter),
            static_cast<unsigned long long>(amount));
}

#endif

#ifndef __HIPCC__  // only AMD's compiler needs these hints

template <class... Arguments>
HS_DEVICE int after_reading(int value, Arguments...) {
  return value;
}
HS_DEVICE int in_each_lane(int value) { return value; }
HS_DEVICE int afresh(int value) { return value; }
HS_DEVICE int32_t load_or(const int32_t* from, int32_t fallback) { return from ? *from : fallback; }

#endif

HS_DEVICE int lane_index() { return unsigned(thread_index()) % kWaveSize; }
HS_DEVICE int wave_index() { return unsigned(thread_index()) / kWaveSize; }

// The sum over this lane and those before it, for the first kLanes lanes.
template <int kLanes = kWaveSize>
HS_DEVICE uint32_t wave_running_sum(uint32_t value) {
#ifdef __GFX9__
  constexpr int kRowShiftRight = 0x110, kLastOfRowBefore = 0x142, kLane31 = 0x143;
  if (kLanes > 1) value += neighbours<kRowShiftRight + 1>(value);
  if (kLanes > 2) value += neighbours<kRowShiftRight + 2>(value);
  if (kLanes > 4) value += neighbours<kRowShiftRight + 4>(value);
  if (kLanes > 8) value += neighbours<kRowShiftRight + 8>(value);
  if (kLanes > 16) value += neighbours<kLastOfRowBefore, 0b1010>(value);
  if (kLanes > 32) value += neighbours<kLane31, 0b1100>(value);
#else
  HS_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const uint32_t earlier = shuffle_up(value, distance);
    if (lane_index() >= distance) value += earlier;
  }
#endif
  return value;
}

}  // namespace hisparse

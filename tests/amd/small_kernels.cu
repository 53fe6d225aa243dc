// Kernels for test_interpreter.py. Each has one table of words, whose first row is its input.
#include "scan.h"

using namespace hisparse;

#define KERNEL(name) extern "C" __global__ void name##_kernel(uint32_t (*rows)[256])

KERNEL(lanes) {
  const int i = thread_index();
  const uint32_t own = rows[0][i];
  rows[1][i] = __builtin_amdgcn_update_dpp(7u, own, 0x113, 0xf, 0xf, false);  // row_shr:3
  rows[2][i] = __builtin_amdgcn_update_dpp(7u, own, 0x102, 0xf, 0x5, true);   // row_shl:2
  rows[3][i] = __builtin_amdgcn_update_dpp(7u, own, 0x125, 0xf, 0xf, false);  // row_ror:5
  rows[4][i] = __builtin_amdgcn_update_dpp(7u, own, 0x138, 0xf, 0xf, false);  // wave_shr:1
  rows[5][i] = __builtin_amdgcn_update_dpp(7u, own, 0x142, 0xa, 0xf, false);  // row_bcast:15
  rows[6][i] = __builtin_amdgcn_update_dpp(7u, own, 0x143, 0xc, 0xf, false);  // row_bcast:31
  rows[7][i] = __shfl(own, own);
  rows[8][i] = __builtin_amdgcn_readlane(own, 40);
  rows[9][i] = popcount(LaneMask{__ballot(own & 1)});
}

// LLVM expands an atomic whose address the wave shares into a scan of its own, over mbcnt.
KERNEL(atomics) {
  __shared__ uint32_t sum;
  if (thread_index() == 0) sum = 0;
  barrier();
  rows[1][thread_index()] = atomicAdd(&sum, rows[0][thread_index()]);
  rows[2][thread_index()] = atomicAdd(&rows[3][rows[0][thread_index()] % 2], 1);
  atomicMax(&rows[5][rows[0][thread_index()] % 2], thread_index() % 3 == 0 ? 1u << 31 : 7u);
  barrier();
  rows[4][thread_index()] = sum;
}

KERNEL(order) {
  if (lane_index() == 0) rows[1][atomicAdd(&rows[2][0], 1)] = 4 * group_index().x + wave_index();
}

// Two loads, a wait for the first, and a use of one of them.
#define WAIT_FOR_ONE(use)                               \
  uint32_t first, second;                               \
  asm volatile(                                         \
      "global_load_dword %0, %2, off\n"                 \
      "global_load_dword %1, %2, off offset:4\n"        \
      "s_waitcnt vmcnt(1)\n" use "\ns_waitcnt vmcnt(0)" \
      : "=&v"(first), "=&v"(second)                     \
      : "v"(rows[0]));                                  \
  rows[1][0] = first

KERNEL(enough_wait) { WAIT_FOR_ONE("v_not_b32 %0, %0"); }
KERNEL(short_wait) { WAIT_FOR_ONE("v_not_b32 %0, %1"); }

KERNEL(overrun) { rows[10][0] = 1; }

KERNEL(lds_overrun) {
  __shared__ uint32_t words[255];
  words[thread_index()] = rows[0][0];
  barrier();
  rows[1][0] = words[0];
}

KERNEL(unknown) { asm volatile("v_sad_u8 v0, v0, v0, v0"); }
KERNEL(unknown_modifier) { asm volatile("v_mul_f32_e64 v0, v0, v0 mul:2"); }

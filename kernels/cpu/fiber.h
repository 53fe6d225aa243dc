// A stack and a place to resume on it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace hisparse::cpu {

constexpr size_t kStackBytes = 32 * 1024 + 64;  // the odd line spreads stacks over the cache's sets

#ifdef __x86_64__

// swapcontext makes a system call for each switch, which would cost 25 times as much.
extern "C" void hisparse_swap_stacks(void** save, void* resume);
asm(R"(
  .pushsection .text
  .local hisparse_swap_stacks
hisparse_swap_stacks:
  .irp reg, rbp, rbx, r12, r13, r14, r15
  push %\reg
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp reg, r15, r14, r13, r12, rbx, rbp
  pop %\reg
  .endr
  pop %rax
  jmp *%rax
  .popsection
)");

struct Context {
  void* stack_pointer;

  void start_at(void (*entry)(), char* stack) {
    void** top = reinterpret_cast<void**>(stack + kStackBytes);
    top[-1] = nullptr;  // a return address, for the alignment that a call would leave
    top[-2] = reinterpret_cast<void*>(entry);
    stack_pointer = top - 8;  // under the six saved registers
  }
  void switch_to(Context& other) { hisparse_swap_stacks(&stack_pointer, other.stack_pointer); }
};

#else

struct Context {
  ucontext_t state;

  void start_at(void (*entry)(), char* stack) {
    getcontext(&state);
    state.uc_stack.ss_sp = stack;
    state.uc_stack.ss_size = kStackBytes;
    makecontext(&state, entry, 0);
  }
  void switch_to(Context& other) { swapcontext(&state, &other.state); }
};

#endif

struct Fiber : Context {
  std::unique_ptr<char[]> stack{new char[kStackBytes]};

  // `entry` must switch away instead of returning.
  void restart(void (*entry)()) { start_at(entry, stack.get()); }
};

}  // namespace hisparse::cpu

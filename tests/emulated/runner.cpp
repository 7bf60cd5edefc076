// Runs the kernels of one instruction set, ISA, for a test in a process of another architecture.
//
// It maps the file that its argument names and prints the address. Then it reads calls, as the
// Python module takes them, and answers each with a newline. Their pointers are into that file.
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "operations.h"

#if defined(__x86_64__)
// Carries out AVX-VNNI's vpdpbusd or vpdpwssd on three ymm registers, for a processor that lacks it.
void emulate_vnni(int, siginfo_t*, void* context) {
  mcontext_t& machine = static_cast<ucontext_t*>(context)->uc_mcontext;
  const uint8_t* code = reinterpret_cast<const uint8_t*>(machine.gregs[REG_RIP]);
  // A three-byte VEX prefix of 256.66.0F38.W0, the opcode, and a ModRM byte with no memory operand.
  if (code[0] != 0xc4 || (code[1] & 0x1f) != 2 || (code[2] & 0x87) != 5 || (code[3] & ~2) != 0x50 ||
      code[4] < 0xc0) {
    std::abort();
  }
  const int sum = (code[4] >> 3 & 7) | (~code[1] >> 4 & 8);
  const int first = ~code[2] >> 3 & 15, second = (code[4] & 7) | (~code[1] >> 2 & 8);
  // XSAVE keeps the registers' lower and upper halves apart.
  for (const int start : {160, 576}) {
    uint8_t* halves = reinterpret_cast<uint8_t*>(machine.fpregs) + start;
    uint32_t sums[4];
    std::memcpy(sums, halves + 16 * sum, 16);
    const uint8_t *a = halves + 16 * first, *b = halves + 16 * second;
    const auto short_at = [](const uint8_t* bytes) { return int16_t(bytes[0] | bytes[1] << 8); };
    for (int i = 0; i < 16; ++i) {
      if (code[3] == 0x50) sums[i / 4] += a[i] * int8_t(b[i]);
      if (code[3] == 0x52 && i % 2 == 0) sums[i / 4] += short_at(a + i) * short_at(b + i);
    }
    std::memcpy(halves + 16 * sum, sums, 16);
  }
  machine.gregs[REG_RIP] += 5;
}
#endif

int main(int, char** arguments) {
#if defined(__x86_64__)
  struct sigaction action = {};
  action.sa_sigaction = emulate_vnni, action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
#endif
  const int file = open(arguments[1], O_RDWR);
  std::printf("%p\n", mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  warmturn::set_threads(2);
  uint64_t header[2], fields[128];  // the header has the operation, and the size of its fields
  while (!std::fflush(stdout) && std::fread(header, sizeof header, 1, stdin)) {
    const warmturn::Operation& operation = warmturn::ISA::kernels.operations[header[0]];
    if (header[1] != operation.argument_bytes || !std::fread(fields, header[1], 1, stdin)) return 1;
    warmturn::Awake awake;
    operation.run(fields);
    std::puts("");
  }
  std::_Exit(0);
}

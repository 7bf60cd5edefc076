// The kernels, compiled for any processor: the compiler maps 128-bit vectors to SSE2 or NEON.
#include "operations.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#define ISA portable
#define LANES 4
#include "kernels.h"

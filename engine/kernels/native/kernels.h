// All kernels, in the namespace of one instruction set. The including file defines ISA and LANES.
//
// A row's result never depends on the other rows or on the number of threads: every sum runs in
// one fixed order. That makes answers identical however requests are batched or chunked.

#define NAME_OF_(token) #token
#define NAME_OF(token) NAME_OF_(token)

namespace warmturn::ISA {
namespace {

// clang-format off
#include "vector.h"
#include "panels.h"
#include "tile.h"
#include "matmul.h"
#include "rows.h"
#include "experts.h"
#include "segment.h"
#include "attention.h"
#include "latent.h"
#include "pick.h"
#include "peak.h"
// clang-format on

template <class Arguments, void (*kernel)(const Arguments&)>
void run(const void* bytes) {
  Arguments arguments;
  std::memcpy(&arguments, bytes, sizeof arguments);
  kernel(arguments);
}

}  // namespace

#define OPERATION(Arguments, kernel) {#kernel, sizeof(Arguments), run<Arguments, kernel>}

const InstructionSet kernels = {
    NAME_OF(ISA),
    LANES,
    {
        OPERATION(Pack, pack),
        OPERATION(Embed, embed),
        OPERATION(Norm, norm),
        OPERATION(Linear, linear),
        OPERATION(RotateAndStore, rotate_and_store),
        OPERATION(Attend, attend),
        OPERATION(LinearByHead, linear_by_head),
        OPERATION(StoreLatent, store_latent),
        OPERATION(AttendLatent, attend_latent),
        OPERATION(Route, route),
        OPERATION(Experts, experts),
        OPERATION(Pick, pick),
        OPERATION(ReadMemory, read_memory),
        OPERATION(MultiplyAdds, multiply_adds),
    },
};

}  // namespace warmturn::ISA

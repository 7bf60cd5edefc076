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
#include "quantized.h"
#include "matmul.h"
#include "rows.h"
#include "experts.h"
#include "segment.h"
#include "segment_bf16.h"
#include "attention.h"
#include "latent.h"
#include "recurrent.h"
#include "sampling.h"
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
        OPERATION(Embed, embed),
        OPERATION(RmsNorm, rms_norm),
        OPERATION(Linear, linear),
        OPERATION(MultiplyRows, multiply_rows),
        OPERATION(SoftCap, soft_cap),
        OPERATION(QkMeanSquares, qk_mean_squares),
        OPERATION(QkNorm, qk_norm),
        OPERATION(ScaleQueries, scale_queries),
        OPERATION(RopeAndCache, rope_and_cache),
        OPERATION(PagedAttention, paged_attention),
        OPERATION(LinearByHead, linear_by_head),
        OPERATION(StoreLatent, store_latent),
        OPERATION(MlaAttention, mla_attention),
        OPERATION(CausalConv, causal_conv),
        OPERATION(Scan, scan),
        OPERATION(Route, route),
        OPERATION(Experts, experts),
        OPERATION(Sample, sample),
        OPERATION(ReadMemory, read_memory),
        OPERATION(MultiplyAdds, multiply_adds),
    },
};

}  // namespace warmturn::ISA

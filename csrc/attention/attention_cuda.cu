// Attention on a GPU. In edge attention, each lane of a subgroup processes one head.
#include "attention/arithmetic.h"
#include "attention/fused_visitors.cuh"
#include "graph/row_scheduler.cuh"

namespace tar_ext::attention {
namespace {

// The `Group` of RowProcessor for a warp or a block.
template <class scalar_t>
struct HeadThreadGroup : ThreadGroup {
  static constexpr int kUnrollFactor = 2;

  template <class V>
  __device__ static V load(const scalar_t* address) {
    return *address;
  }
  __device__ static void store(scalar_t* address, scalar_t value) { *address = value; }
  __device__ static scalar_t exp(scalar_t x) { return std::exp(x); }
  template <class Pass>
  __device__ static void prefetch_entry(const AttentionParams<scalar_t>&, const Pass&, int64_t) {}
};

template <class scalar_t, class Pass>
__global__ void __launch_bounds__(kRowBlockSize, 1)
    attention_kernel(const AttentionParams<scalar_t> params, const Pass pass, int lanes_per_entry) {
  using Processor = RowProcessor<scalar_t, scalar_t, HeadThreadGroup<scalar_t>>;
  for_each_row(params.graph, lanes_per_entry, [&](const ThreadGroup& group, int64_t rank) {
    for (int64_t head = group.lane(); head < params.num_heads; head += lanes_per_entry) {
      Processor(params, {group}, rank, head).run(pass);
    }
  });
}

struct CudaBackend {
  template <class scalar_t, class Pass>
  static void run(const AttentionParams<scalar_t>& params, const Pass& pass,
                  const ArgumentChecker& checker) {
    // It must divide num_heads, so that all threads of a group call the reductions equally often.
    int lanes_per_entry = kWarpSize;
    while (params.num_heads % lanes_per_entry != 0) lanes_per_entry /= 2;
    launch_row_kernel(attention_kernel<scalar_t, Pass>, params.graph, checker, params, pass,
                      lanes_per_entry);
  }

  template <FusedPass Pass, class scalar_t>
  static void run_fused(const FusedParams<scalar_t>& params, const ArgumentChecker& checker) {
    using Visitor = std::conditional_t<Pass == FusedPass::kBackwardBySrc, SrcVisitor<scalar_t>,
                                       DstVisitor<scalar_t, Pass == FusedPass::kBackwardByDst>>;
    spmm::launch_tile_kernel<Visitor, scalar_t>(params, checker);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tar_ext, TAR_EXT_GPU_KEY, m) {
  m.impl("csr_edge_attention", TORCH_BOX(&csr_edge_attention<CudaBackend>));
  m.impl("csr_edge_attention_backward", TORCH_BOX(&csr_edge_attention_backward<CudaBackend>));
  m.impl("csr_attention_spmm", TORCH_BOX(&csr_attention_spmm<CudaBackend>));
  m.impl("csr_attention_spmm_backward_dst",
         TORCH_BOX(&csr_attention_spmm_backward_dst<CudaBackend>));
  m.impl("csr_attention_spmm_backward_src",
         TORCH_BOX(&csr_attention_spmm_backward_src<CudaBackend>));
}

}  // namespace tar_ext::attention

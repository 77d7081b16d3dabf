// Attention on the CPU, vectorized over the heads.
#include "common/no_auto_vectorization.h"  // must come first
//
#include "attention/arithmetic.h"
#include "attention/fused_cpu.h"
#include "common/simd.h"
#include "graph/row_scheduler_cpu.h"

namespace tar_ext::attention {
namespace {

// The `Group` of RowProcessor for one thread that processes an entire row.
template <class scalar_t>
class SerialGroup {
 public:
  static constexpr int kUnrollFactor = 1;
  static int subgroup() { return 0; }
  static int num_subgroups() { return 1; }

  template <class V>
  static TAR_EXT_INLINE V load(const scalar_t* address) {
    return tar_ext::load<V>(address);
  }
  template <class V>
  static TAR_EXT_INLINE void store(scalar_t* address, V value) {
    tar_ext::store(address, value);
  }
  template <class V>
  static TAR_EXT_INLINE V exp(V x) {
    return vector_exp<scalar_t>(x);
  }
  template <class V>
  static TAR_EXT_INLINE V reduce_sum(V value) {
    return value;
  }
  template <class V>
  static TAR_EXT_INLINE V reduce_max(V value) {
    return value;
  }

  // Per-edge tensors are in edge_index order, so a row accesses them at random.
  static TAR_EXT_INLINE void prefetch_entry(const AttentionParams<scalar_t>& params,
                                            const ForwardPass<scalar_t>& pass, int64_t entry) {
    prefetch</*ForWriting=*/true>(pass.alpha + get_prefetch_offset(params, entry));
  }
  static TAR_EXT_INLINE void prefetch_entry(const AttentionParams<scalar_t>& params,
                                            const BackwardPass<scalar_t>& pass, int64_t entry) {
    const int64_t offset = get_prefetch_offset(params, entry);
    prefetch(pass.alpha + offset);
    prefetch(pass.grad_alpha + offset);
    prefetch</*ForWriting=*/true>(pass.grad_edge + offset);
  }

 private:
  static TAR_EXT_INLINE int64_t get_prefetch_offset(const AttentionParams<scalar_t>& params,
                                                    int64_t entry) {
    constexpr int kPrefetchDistance = 24;
    const int64_t prefetch_entry = minimum(entry + kPrefetchDistance, params.graph.nnz() - 1);
    return params.graph.edge_id(prefetch_entry) * params.num_heads;
  }
};

struct CpuBackend {
  template <class scalar_t, class Pass>
  static void run(const AttentionParams<scalar_t>& shared_params, const Pass& shared_pass,
                  const ArgumentChecker&) {
    constexpr int kBytesPerEntry = 2 * kCacheLineBytes;
    for_each_block(shared_params.graph, kBytesPerEntry, [&](const CsrGraph& block, BufferPool&) {
      // Local copies, which stores cannot alias.
      AttentionParams<scalar_t> params = shared_params;
      params.graph = block;
      const Pass pass = shared_pass;
      const auto process_heads = [&](auto zero, int64_t first_head) TAR_EXT_INLINE_LAMBDA {
        using Processor = RowProcessor<decltype(zero), scalar_t, SerialGroup<scalar_t>>;
        for (int64_t rank = 0; rank < block.num_rows(); ++rank) {
          Processor(params, {}, rank, first_head).run(pass);
        }
      };
      for_each_vector<scalar_t>(params.num_heads, process_heads);
    });
  }

  template <FusedPass Pass, class scalar_t>
  static void run_fused(const FusedParams<scalar_t>& params, const ArgumentChecker&) {
    const spmm::BlockMultiplier<scalar_t> multiplier(params.dense, params.graph.num_rows());
    const auto process_block = [&](const CsrGraph& block, BufferPool& buffers) {
      const FusedBlock<scalar_t> fused(params, multiplier, block, buffers);
      if constexpr (Pass == FusedPass::kForward) fused.run_forward();
      if constexpr (Pass == FusedPass::kBackwardByDst) fused.run_backward_by_dst();
      if constexpr (Pass == FusedPass::kBackwardBySrc) fused.run_backward_by_src();
    };
    constexpr int kMaxBuffers = 6;
    const int64_t buffer_bytes = kMaxBuffers * params.num_heads * sizeof(scalar_t);
    for_each_block(params.graph, params.dense.row_bytes() + buffer_bytes, process_block);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tar_ext, CPU, m) {
  m.impl("csr_edge_attention", TORCH_BOX(&csr_edge_attention<CpuBackend>));
  m.impl("csr_edge_attention_backward", TORCH_BOX(&csr_edge_attention_backward<CpuBackend>));
  m.impl("csr_attention_spmm", TORCH_BOX(&csr_attention_spmm<CpuBackend>));
  m.impl("csr_attention_spmm_backward_dst",
         TORCH_BOX(&csr_attention_spmm_backward_dst<CpuBackend>));
  m.impl("csr_attention_spmm_backward_src",
         TORCH_BOX(&csr_attention_spmm_backward_src<CpuBackend>));
}

}  // namespace tar_ext::attention

// SpMM, SDDMM and diffusion on a GPU.
#include "spmm/params.h"
#include "spmm/tile_traversal.cuh"

namespace tar_ext::spmm {
namespace {

// The `Visitor` of tile_traversal.cuh for weights and dot products in per-edge tensors.
template <class scalar_t, bool WithSddmm>
class EdgeTensorVisitor {
 public:
  using Params = SpmmParams<scalar_t>;
  using Entry = scalar_t;  // the weight
  static constexpr bool kWithSpmm = true;
  static constexpr bool kWithSddmm = WithSddmm;
  static constexpr bool kWithDiffusion = !WithSddmm;

  __device__ EdgeTensorVisitor(const Params& params, const TileThread& thread)
      : params_(params), thread_(thread) {}

  __device__ Entry load(int64_t, int64_t edge) const {
    return params_.edge_weight && params_.dense.out ? params_.edge_weight[get_index(edge)] : 1;
  }

  __device__ scalar_t process(Entry weight, int64_t edge, scalar_t dot,
                              ThreadItems<scalar_t>&) const {
    if (WithSddmm) thread_.accumulate(dot, params_.sddmm_out, get_index(edge), edge != kNoEdge);
    return weight;
  }

  __device__ void reduce(const ThreadGroup& group, ThreadItems<scalar_t>& sums) const {
    if (params_.dense.out) group.reduce_sum_in_place(sums);
  }

 private:
  __device__ int64_t get_index(int64_t edge) const {
    return edge * params_.dense.num_heads + thread_.head;
  }

  const Params& params_;
  TileThread thread_;
};

struct CudaBackend {
  template <class scalar_t>
  static void run(const SpmmParams<scalar_t>& params, const ArgumentChecker& checker) {
    if (params.sddmm_out) {
      launch_tile_kernel<EdgeTensorVisitor<scalar_t, true>, scalar_t>(params, checker);
    } else {
      launch_tile_kernel<EdgeTensorVisitor<scalar_t, false>, scalar_t>(params, checker);
    }
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tar_ext, TAR_EXT_GPU_KEY, m) {
  m.impl("csr_spmm", TORCH_BOX(&csr_spmm<CudaBackend>));
  m.impl("csr_spmm_backward", TORCH_BOX(&csr_spmm_backward<CudaBackend>));
  m.impl("csr_diffuse", TORCH_BOX(&csr_diffuse<CudaBackend>));
}

}  // namespace tar_ext::spmm

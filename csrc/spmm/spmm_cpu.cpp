// SpMM, SDDMM and diffusion on the CPU, vectorized over the channels of each head.
#include "common/no_auto_vectorization.h"  // must come first
//
#include <algorithm>

#include "common/huge_pages.h"
#include "spmm/head_kernels_cpu.h"
#include "spmm/params.h"
#include "spmm/tile_kernels_cpu.h"

namespace tar_ext::spmm {
namespace {

constexpr int kMaxVectorsPerTile = 8;

// Returns the widest tile that starts at `channel` and that the head fills. Only float32 has
// kernels for every size, which limits the build time.
template <class storage_t, int Lanes = kLanesOf<opmath_t<storage_t>>,
          int Count = kMaxVectorsPerTile>
Tile<opmath_t<storage_t>> select_tile(int64_t channel, int64_t num_channels, int64_t& tile_size) {
  constexpr bool kIsFloat = std::is_same_v<storage_t, float>;
  const int64_t remaining_channels = num_channels - channel;
  if constexpr (Lanes > 1) {
    if (num_channels < Lanes) {
      constexpr int kNarrowerLanes = kIsFloat ? Lanes / 2 : 1;
      constexpr int kNarrowerCount = kNarrowerLanes > 1 ? 2 : 1;
      return select_tile<storage_t, kNarrowerLanes, kNarrowerCount>(channel, num_channels,
                                                                    tile_size);
    }
  }
  if constexpr (Count > 1) {
    if (remaining_channels <= (Count - 1) * Lanes) {
      constexpr int kSmallerCount = kIsFloat ? Count - 1 : Count / 2;
      return select_tile<storage_t, Lanes, kSmallerCount>(channel, num_channels, tile_size);
    }
  }
  using Kernels = TileKernels<storage_t, Lanes, Count>;
  tile_size = minimum<int64_t>(Count * Lanes, remaining_channels);
  return {Kernels::run_spmm, Kernels::run_sddmm, {/*first=*/channel, /*last=*/tile_size - Lanes}};
}

}  // namespace

template <class scalar_t>
BlockMultiplier<scalar_t>::BlockMultiplier(const DenseOperands& dense, int64_t num_rows)
    : dense_(dense) {
  advise_huge_pages(dense.out, num_rows * dense.row_bytes());
  dispatch_storage_type<scalar_t>(dense.dtype, [&](auto zero) {
    int64_t tile_size = 0;
    for (int64_t channel = 0; channel < dense.num_channels; channel += tile_size) {
      tiles_.push_back(select_tile<decltype(zero)>(channel, dense.num_channels, tile_size));
    }
  });
  if constexpr (std::is_same_v<scalar_t, float>) {
    if (dense.dtype == ScalarType::Float && dense.row_size() == 1) {
      tiles_[0].run_spmm = TileKernels<float, 1, 1, /*IsSpmv=*/true>::run_spmm;
    }
#ifdef TAR_EXT_HEAD_KERNELS
    constexpr int kSize = HeadKernels::kSize;
    if (dense.dtype == ScalarType::Float && dense.num_channels == kSize &&
        dense.num_heads % kSize == 0) {
      const TileOffsets offsets{/*first=*/0, /*last=*/(kSize - 1) * kSize};
      tiles_[0] = {HeadKernels::run_spmm, HeadKernels::run_sddmm, offsets};
      heads_per_tile_ = kSize;
    }
#endif
  }
}

template <class scalar_t>
BlockMultiplier<scalar_t>::~BlockMultiplier() = default;

template <class scalar_t>
void BlockMultiplier<scalar_t>::run_spmm(const CsrGraph& block, const scalar_t* weights,
                                         const DiffusionHop<scalar_t>& hop) const {
  for (int64_t head = 0; head < dense_.num_heads; head += heads_per_tile_) {
    for (Tile<scalar_t> tile : tiles_) {
      tile.offsets.first += head * dense_.num_channels;
      tile.run_spmm(block, dense_, tile.offsets, weights ? weights + head : nullptr, hop);
    }
  }
}

template <class scalar_t>
scalar_t* BlockMultiplier<scalar_t>::run_sddmm(const CsrGraph& block, BufferPool& buffers) const {
  scalar_t* dots = buffers.allocate<scalar_t>(block.nnz() * dense_.num_heads);
  std::fill_n(dots, block.nnz() * dense_.num_heads, scalar_t{0});
  for (int64_t head = 0; head < dense_.num_heads; head += heads_per_tile_) {
    for (Tile<scalar_t> tile : tiles_) {
      tile.offsets.first += head * dense_.num_channels;
      tile.run_sddmm(block, dense_, tile.offsets, dots + head);
    }
  }
  return dots;
}

template <class scalar_t>
const scalar_t* BlockMultiplier<scalar_t>::gather_edges(const CsrGraph& shared_block,
                                                        const scalar_t* edge_values,
                                                        BufferPool& buffers) const {
  const CsrGraph block = shared_block;  // a local copy, which stores cannot alias
  const int64_t num_heads = dense_.num_heads;
  scalar_t* values = buffers.allocate<scalar_t>(block.nnz() * num_heads);
  for_each_vector<scalar_t>(num_heads, [=](auto zero, int64_t head) {
    for (int64_t entry = 0; entry < block.nnz(); ++entry) {
      store(values + entry * num_heads + head,
            load<decltype(zero)>(edge_values + block.edge_id(entry) * num_heads + head));
    }
  });
  return values;
}

template class BlockMultiplier<float>;
template class BlockMultiplier<double>;

namespace {

// Copies `values` [block.nnz(), num_heads] to the block's rows of `edge_values`.
template <class scalar_t>
void scatter_edges(CsrGraph block, const scalar_t* values, int64_t num_heads,
                   scalar_t* edge_values) {
  for_each_vector<scalar_t>(num_heads, [=](auto zero, int64_t head) {
    for (int64_t entry = 0; entry < block.nnz(); ++entry) {
      store(edge_values + block.edge_id(entry) * num_heads + head,
            load<decltype(zero)>(values + entry * num_heads + head));
    }
  });
}

struct CpuBackend {
  template <class scalar_t>
  static void run(const SpmmParams<scalar_t>& params, const ArgumentChecker&) {
    const DenseOperands& dense = params.dense;
    const BlockMultiplier<scalar_t> multiplier(dense, params.graph.num_rows());
    const auto get_weights = [&](const CsrGraph& block, BufferPool& buffers) -> const scalar_t* {
      if (!params.edge_weight) return nullptr;
      if (!block.has_edge_id()) return params.edge_weight + block.first_entry() * dense.num_heads;
      return multiplier.gather_edges(block, params.edge_weight, buffers);
    };
    const auto process_block = [&](const CsrGraph& block, BufferPool& buffers) {
      if (dense.out) multiplier.run_spmm(block, get_weights(block, buffers), params.hop);
      if (params.sddmm_out) {
        const scalar_t* dots = multiplier.run_sddmm(block, buffers);
        scatter_edges(block, dots, dense.num_heads, params.sddmm_out);
      }
    };
    for_each_block(params.graph, dense.row_bytes(), process_block);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tar_ext, CPU, m) {
  m.impl("csr_spmm", TORCH_BOX(&csr_spmm<CpuBackend>));
  m.impl("csr_spmm_backward", TORCH_BOX(&csr_spmm_backward<CpuBackend>));
  m.impl("csr_diffuse", TORCH_BOX(&csr_diffuse<CpuBackend>));
}

}  // namespace tar_ext::spmm

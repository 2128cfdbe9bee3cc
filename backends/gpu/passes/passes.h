// The passes that only GPUs need. GpuBackend says when they run.
#pragma once

#include "lib/kernel/kernel.h"

namespace kiln::gpu {

/// Lets a kernel that finds moments also store what follows from them and from constants, such as a scale.
void extendMoments(Graph& graph);
/// For images: rounds the room for a tensor's channels up to whole texels.
void padChannels(Graph& graph);
/// Moves into images the temporaries and weights whose kernels allow it.
void assignImages(Plan& plan, const Target& target);

}  // namespace kiln::gpu

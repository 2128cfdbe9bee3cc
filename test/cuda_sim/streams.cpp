// The test driver's streams, graphs and events.
#include <algorithm>
#include <chrono>
#include <list>
#include <optional>
#include <utility>

#include "test/cuda_sim/machine.h"

using namespace kiln::sim;

struct CUevent_st {
  /// In seconds, once its record has had its turn.
  std::shared_ptr<std::optional<double>> time = std::make_shared<std::optional<double>>();
};
struct CUgraphNode_st {};
/// A chain.
struct CUgraph_st {
  std::vector<Work> work;
  std::list<CUgraphNode_st> nodes;
};
struct CUgraphExec_st : CUgraph_st {};

namespace {

CUstream_st& streamOf(CUstream stream) {
  return stream == nullptr || stream == CU_STREAM_LEGACY ? machine.defaultStream : live(stream);
}

void requireNoFault() { require(machine.context.stickyError == CUDA_SUCCESS, machine.context.stickyError); }

CUresult addNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t count,
                 const std::function<Work()>& make) {
  return inContext([&] {
    std::list<CUgraphNode_st>& nodes = live(graph).nodes;
    require(nodes.empty() ? count == 0 : count == 1 && *after == &nodes.back(), CUDA_ERROR_NOT_SUPPORTED);
    graph->work.push_back(make());
    *node = &nodes.emplace_back();
  });
}

}  // namespace

void kiln::sim::enqueue(CUstream stream, Work work) {
  requireNoFault();
  CUstream_st& target = streamOf(stream);
  (target.isCapturing ? target.captured : target.queued).push_back(std::move(work));
}

void kiln::sim::idle(CUstream stream) {
  if (!streamOf(stream).isCapturing)
    enqueue(stream, [] { machine.idleSeconds += static_cast<double>(setting("KILN_CUDA_SIM_LATENCY", 0)); });
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  return inContext([&] { *stream = make<CUstream_st>(); });
}
CUresult cuStreamDestroy(CUstream stream) { return release(stream); }

CUresult cuStreamSynchronize(CUstream stream) {
  return inContext([&] {
    require(!streamOf(stream).isCapturing, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    for (const Work& work : std::exchange(streamOf(stream).queued, {})) {
      if (machine.context.stickyError == CUDA_SUCCESS) work();
    }
    requireNoFault();
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return inContext([&] {
    *status = streamOf(stream).isCapturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  return inContext([&] {
    require(!std::exchange(live(stream).isCapturing, true), CUDA_ERROR_ILLEGAL_STATE);
    ++machine.captures;
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return inContext([&] {
    require(std::exchange(live(stream).isCapturing, false), CUDA_ERROR_ILLEGAL_STATE);
    (*graph = make<CUgraph_st>())->work = std::exchange(stream->captured, {});
  });
}

CUresult cuGraphCreate(CUgraph* graph, unsigned) {
  return inContext([&] { *graph = make<CUgraph_st>(); });
}

CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS* launch) {
  return addNode(node, graph, after, count, [&] { return launchOf(*launch); });
}

CUresult cuGraphAddMemcpyNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t count,
                              const CUDA_MEMCPY3D* copy, CUcontext) {
  return addNode(node, graph, after, count, [&] {
    require(copy->srcMemoryType == CU_MEMORYTYPE_DEVICE && copy->dstMemoryType == CU_MEMORYTYPE_DEVICE &&
            copy->Height == 1 && copy->Depth == 1);
    return copyOf(copy->dstDevice, copy->srcDevice, copy->WidthInBytes);
  });
}

CUresult cuGraphAddMemsetNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t count,
                              const CUDA_MEMSET_NODE_PARAMS* fill, CUcontext) {
  return addNode(node, graph, after, count, [&] {
    require(fill->elementSize == 1 && fill->height == 1);
    return fillOf(fill->dst, fill->value, fill->width);
  });
}

CUresult cuGraphAddEventRecordNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t count,
                                   CUevent event) {
  return addNode(node, graph, after, count, [&]() -> Work {
    live(event).time->reset();
    return [time = event->time] {
      const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
      *time = now.count() + machine.idleSeconds;
    };
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  return inContext([&] { (*executable = make<CUgraphExec_st>())->work = live(graph).work; });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return inContext([&] {
    require(!streamOf(stream).isCapturing, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    idle(stream);
    for (const Work& work : live(executable).work) enqueue(stream, work);
    ++machine.graphLaunches;
  });
}

CUresult cuGraphDestroy(CUgraph graph) { return release(graph); }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return release(executable); }

CUresult cuEventCreate(CUevent* event, unsigned) {
  return inContext([&] { *event = make<CUevent_st>(); });
}
CUresult cuEventDestroy(CUevent event) { return release(event); }

// The first version, which every driver has. cuda.h names a later one.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return inContext([&] {
    require(live(start).time->has_value() && live(end).time->has_value(), CUDA_ERROR_NOT_READY);
    *milliseconds = static_cast<float>((end->time->value() - start->time->value()) * 1000);
  });
}

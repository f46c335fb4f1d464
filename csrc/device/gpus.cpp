#include "gpus.h"

#include <pthread.h>

#include <algorithm>
#include <cstdlib>
#include <sstream>
#include <vector>

namespace fakepg::device {
namespace {

int ownNode = 0, gpusOnNode = 0;
std::vector<uint32_t> visibleGpus;  // written once, before `initialised`
std::atomic<bool> initialised = false, inBadFork = false;
thread_local c10::DeviceIndex current = 0;

// As the driver reads CUDA_VISIBLE_DEVICES: up to the first entry that is not valid, and nothing if
// one repeats. The variable describes the user's own node, so any index is taken to exist.
std::vector<uint32_t> readVisibleGpus() {
  std::vector<uint32_t> gpus;
  const char* listed = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!listed) {
    for (int gpu = 0; gpu < gpusOnNode; ++gpu) gpus.push_back(gpu);
    return gpus;
  }
  std::istringstream entries(listed);
  for (std::string entry; gpus.size() < kMostGpus && std::getline(entries, entry, ',');) {
    int index = -1;
    const bool isUuid = entry.starts_with("GPU-") || entry.starts_with("MIG-");
    if (!isUuid && (!(std::istringstream(entry) >> index) || index < 0)) break;
    const uint32_t gpu = isUuid ? std::hash<std::string>()(entry) : index;
    if (std::ranges::find(gpus, gpu) != gpus.end()) return {};
    gpus.push_back(gpu);
  }
  return gpus;
}

}  // namespace

void plugIn(int node, int count) {
  ownNode = node;
  gpusOnNode = std::min(count, kMostGpus);
  pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); },
                 [] {
                   inBadFork = initialised.load();
                   mutex.unlock();
                 });
  isOn = true;
}

void initialise() {
  if (initialised) return;
  const std::lock_guard lock(mutex);
  if (!initialised) visibleGpus = readVisibleGpus();
  initialised = true;
}

bool isInitialised() { return initialised && !inBadFork; }

bool isInBadFork() { return inBadFork; }

int gpuCount() { return initialised ? visibleGpus.size() : readVisibleGpus().size(); }

int64_t identityOf(c10::DeviceIndex gpu) {
  return int64_t{ownNode} << 32 | visibleGpus[usable(cuda(gpu))];
}

c10::DeviceIndex currentGpu() { return current; }

void setCurrentGpu(c10::DeviceIndex gpu) noexcept { current = gpu; }

c10::DeviceIndex usable(c10::Device device) {
  TORCH_CHECK(!inBadFork,
              "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, "
              "you must use the 'spawn' start method");
  initialise();
  const c10::DeviceIndex gpu = device.has_index() ? device.index() : current;
  if (gpu >= std::ssize(visibleGpus)) [[unlikely]] {
    TORCH_CHECK(!visibleGpus.empty(), "No CUDA GPUs are available");
    constexpr int kInvalidDevice = 101;
    throw c10::AcceleratorError(
        {__func__, __FILE__, __LINE__}, kInvalidDevice,
        c10::str("CUDA error: invalid device ordinal ", int{gpu}, ": a node has ",
                 visibleGpus.size(), " GPUs here. It has one for each of its ranks, or those that ",
                 "CUDA_VISIBLE_DEVICES lists"));
  }
  return gpu;
}

}  // namespace fakepg::device

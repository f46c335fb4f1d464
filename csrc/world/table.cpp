#include "table.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <climits>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>

#include "system.h"

namespace fakepg::world {
namespace {

int sizeClass(size_t bytes) { return std::bit_width((std::max<size_t>(bytes, 1) - 1) / kLine); }

size_t unitsOf(size_t bytes) { return (bytes + Table::kStageUnit - 1) / Table::kStageUnit; }

}  // namespace

void Lock::lock() {
  for (int attempt = 0; attempt < 200; ++attempt) {
    uint32_t free = 0;
    if (state_ == 0 && state_.compare_exchange_weak(free, 1)) return;
  }
  while (state_.exchange(2) != 0) system::sleepOn(state_, 2);
}

void Lock::unlock() {
  if (state_.exchange(0) == 2) system::wake(state_, 1);
}

size_t Table::bytesFor(int ranks) { return heapStart(ranks) + heapBytes(ranks); }

Table::Table(int file, int ranks) : ranks_(ranks) {
  void* memory = mmap(nullptr, bytesFor(ranks), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (memory == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(), "cannot map the world's shared memory");
  }
  header_ = static_cast<Header*>(memory);
}

Table::~Table() { munmap(header_, bytesFor(ranks_)); }

void Table::notify(int rank, bool urgent) const {
  RankSlot& target = slot(rank);
  ++target.wakeups;
  if (target.sleepers > 0) {
    system::wake(target.wakeups, INT_MAX);
  } else if (target.waiters == 0 && (urgent || target.listening)) {
    ++target.backgroundWakeups;
    system::wake(target.backgroundWakeups, 1);
  }
}

void Table::notifyAll() const {
  for (int rank = 0; rank < ranks_; ++rank) notify(rank, /*urgent=*/true);
}

Ref Table::allocate(size_t bytes) const {
  const int power = sizeClass(bytes);
  Ref& free = header_->freeRecords[power];
  if (free) return std::exchange(free, at<Ref>(free));
  if ((header_->heapUsed + (size_t{1} << power)) * kLine > heapBytes(ranks_)) {
    throw std::runtime_error("the calls that are pending fill the world's " +
                             std::to_string(heapBytes(ranks_) >> 20) +
                             " MiB table. Wait for some before starting more");
  }
  return heapStart(ranks_) / kLine +
         std::exchange(header_->heapUsed, header_->heapUsed + (Ref{1} << power));
}

void Table::release(Ref record, size_t bytes) const {
  at<Ref>(record) = std::exchange(header_->freeRecords[sizeClass(bytes)], record);
}

bool Table::heapIsRoomy() const { return header_->heapUsed * kLine < heapBytes(ranks_) / 4; }

Ref Table::allocateStage(size_t bytes) const {
  // The first fit, so that the same few pages are used again and again.
  bool* const begin = header_->stageTaken;
  bool* const end = begin + stageUnits(ranks_);
  bool* const found = std::search_n(begin, end, unitsOf(bytes), false);
  if (found == end) {
    header_->starved = true;
    return 0;
  }
  std::fill_n(found, unitsOf(bytes), true);
  return (stageStart(ranks_) + (found - begin) * kStageUnit) / kLine;
}

bool Table::releaseStage(Ref stage, size_t bytes) const {
  const size_t first = (stage * kLine - stageStart(ranks_)) / kStageUnit;
  std::fill_n(header_->stageTaken + first, unitsOf(bytes), false);
  return std::exchange(header_->starved, false);
}

}  // namespace fakepg::world

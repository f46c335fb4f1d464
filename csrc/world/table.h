// The memory that every rank of a world shares: a slot for each rank, a heap of small records, and
// a pool in which large tensors are staged piece by piece. No torch here, nor in meeting.h or
// engine.h.
//
// Invariants and memory orders, for all three files:
//  - A file of zeros is a valid empty table. Records refer to each other by offset, since each
//    process maps the table at its own address.
//  - Every field that is not atomic is written under `Table::lock`, or by its one owner before an
//    atomic store publishes it. No rank blocks, allocates or copies a tensor under that lock.
//  - Every atomic is sequentially consistent. Sleeping depends on that: a sleeper counts itself and
//    then reads `wakeups`, a notifier adds to `wakeups` and then reads the count, and one sees the
//    other.
//  - Whoever changes what a rank could do next notifies that rank afterwards. So when every thread
//    of every rank is asleep, nothing in the table can ever move again.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace fakepg::world {

// A place in the table, in lines of 64 bytes. Zero is none.
using Ref = uint32_t;
inline constexpr size_t kLine = 64;

class Lock {
 public:
  void lock();
  void unlock();

 private:
  std::atomic<uint32_t> state_;  // 0 free, 1 held, 2 held and wanted
};

struct Queue {
  Ref first, last;
};

struct alignas(kLine) RankSlot {
  std::atomic<uint32_t> wakeups;  // the futex word on which the rank sleeps
  std::atomic<uint32_t> waiters;  // the rank's own threads inside a wait, awake or asleep
  std::atomic<uint32_t> sleepers;
  std::atomic<uint32_t> backgroundWakeups;
  std::atomic<uint32_t> listening;  // every notification is to wake the background thread

  // Told to the supervisor.
  std::atomic<uint32_t> holdsBack;  // something is held back until the world comes to rest
  std::atomic<int64_t> deadline;    // of its earliest wait that has one, or 0
  std::atomic<uint64_t> wakeupsAddress, backgroundThread;

  // Told by the supervisor.
  std::atomic<uint32_t> releases, expiries, killed;

  Queue sends, receives;  // those addressed to this rank that have no partner yet
};

class Table {
 public:
  static constexpr int kMostRanks = 4096;
  static constexpr size_t kBuckets = 4096;

  static size_t bytesFor(int ranks);
  Table(int file, int ranks);
  Table(const Table&) = delete;
  Table& operator=(const Table&) = delete;
  ~Table();

  int ranks() const { return ranks_; }
  RankSlot& slot(int rank) const { return reinterpret_cast<RankSlot*>(header_ + 1)[rank]; }
  template <typename Record>
  Record& at(Ref ref) const {
    return *reinterpret_cast<Record*>(reinterpret_cast<std::byte*>(header_) + ref * kLine);
  }

  // An urgent notification is one that other ranks depend on: it wakes the rank's background thread
  // if none of its own threads is waiting.
  void notify(int rank, bool urgent) const;
  void notifyAll() const;

  Lock& lock() const { return header_->lock; }
  std::atomic<uint64_t>& activity() const { return header_->activity; }
  std::atomic<uint32_t>& disputes() const { return header_->disputes; }
  std::atomic<uint32_t>& killings() const { return header_->killings; }

  // The rest needs the lock.
  Ref& bucket(uint64_t hash) const { return header_->buckets[hash % kBuckets]; }

  // Throws when the heap is full. The record is not cleared.
  Ref allocate(size_t bytes) const;
  void release(Ref record, size_t bytes) const;
  bool heapIsRoomy() const;

  // Gives 0 when the pool is full. The next release then returns true, and must notify every rank.
  Ref allocateStage(size_t bytes) const;
  bool releaseStage(Ref stage, size_t bytes) const;

  static constexpr size_t kStageUnit = 64 << 10;

 private:
  static constexpr size_t kLeastStageUnits = 512;

  struct alignas(kLine) Header {
    Lock lock;
    std::atomic<uint64_t> activity;  // moves with every call that is posted
    std::atomic<uint32_t> disputes, killings;
    Ref heapUsed;
    Ref freeRecords[32];  // a list for each power of two
    Ref buckets[kBuckets];
    bool starved;
    bool stageTaken[kLeastStageUnits + 2 * kMostRanks];
  };

  static size_t stageUnits(int ranks) { return kLeastStageUnits + 2 * ranks; }
  static size_t heapBytes(int ranks) { return (size_t{1024} + ranks) << 18; }
  static size_t stageStart(int ranks) { return sizeof(Header) + ranks * sizeof(RankSlot); }
  static size_t heapStart(int ranks) { return stageStart(ranks) + stageUnits(ranks) * kStageUnit; }

  Header* header_;
  int ranks_;
};

}  // namespace fakepg::world

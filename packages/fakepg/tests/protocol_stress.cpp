// Drives the shared-memory protocol alone, with a thread for each rank and no torch. Every rank
// draws the same random calls, keeps several pending, and checks each result by arithmetic.
#include <cstdio>
#include <cstdlib>

#include "world/engine.cpp"
#include "world/meeting.cpp"
#include "world/system.cpp"
#include "world/table.cpp"

using namespace fakepg;
using namespace fakepg::world;

namespace {

constexpr int kRanks = 5;

struct Call : Request {
  std::vector<uint8_t> input, output, expected;
};

constexpr size_t kPeriod = 251;

uint8_t byteOf(int call, int rank, size_t index) { return call + 31 * rank + index % kPeriod; }

// Appends byte(0) to byte(length - 1), which repeat. Copies leave the time to the protocol.
void append(std::vector<uint8_t>& bytes, size_t length, const auto& byte) {
  bytes.resize(bytes.size() + length);
  uint8_t* const start = bytes.data() + bytes.size() - length;
  for (size_t i = 0; i < std::min(length, kPeriod); ++i) start[i] = byte(i);
  for (size_t done = kPeriod; done < length; done *= 2) {
    std::copy_n(start, std::min(done, length - done), start + done);
  }
}

void add(std::byte* total, const std::byte* next, size_t bytes) {
  for (size_t i = 0; i < bytes; ++i) total[i] = std::byte(uint8_t(total[i]) + uint8_t(next[i]));
}

// The calls of one step: a sum, an all-to-all, or a send and a receive round the ring.
Requests makeStep(int number, int rank, int kind, size_t length, uint64_t lane) {
  static const auto members = std::make_shared<const std::vector<int>>(std::vector{0, 1, 2, 3, 4});
  Requests step;
  const auto make = [&](size_t gives, size_t takes) -> Call& {
    auto& call = static_cast<Call&>(*step.emplace_back(std::make_shared<Call>()));
    append(call.input, gives, [&](size_t i) { return byteOf(number, rank, i); });
    call.output.resize(takes);
    call.lane = lane;
    call.participant.offer = {
        .channel = 1, .turn = uint64_t(number), .members = members, .member = rank};
    call.participant.offer.stream = {std::as_writable_bytes(std::span(call.input))};
    return call;
  };
  const auto read = [&](Call& call, int member, size_t at) {
    const Bytes output = std::as_writable_bytes(std::span(call.output));
    call.participant.offer.reads.push_back({member, 0, output.subspan(at, length)});
  };

  if (kind == 0) {
    Call& call = make(length, length);
    call.participant.offer.fold = add;
    read(call, 0, 0);
    append(call.expected, length, [&](size_t i) {
      uint8_t total = 0;
      for (int other = 0; other < kRanks; ++other) total += byteOf(number, other, i);
      return total;
    });
  } else if (kind == 1) {
    Call& call = make(kRanks * length, kRanks * length);
    call.participant.offer.gives.assign(kRanks, length);
    for (int other = 0; other < kRanks; ++other) {
      read(call, other, other * length);
      const size_t first = rank * length;
      append(call.expected, length, [&](size_t i) { return byteOf(number, other, first + i); });
    }
  } else {
    Offer& send = make(length, 0).participant.offer;
    send.role = Offer::Role::send;
    send.peer = (rank + 1) % kRanks;
    Call& call = make(0, length);
    call.participant.offer.role = Offer::Role::receive;
    read(call, 0, 0);
    const int sender = (rank + kRanks - 1) % kRanks;
    append(call.expected, length, [&](size_t i) { return byteOf(number, sender, i); });
  }
  return step;
}

int runRank(const std::shared_ptr<const Table>& table, int rank, int steps) {
  Engine engine(table, rank, std::nullopt);
  std::mt19937 same(1), own(rank);
  std::vector<Requests> pending;
  int wrong = 0;
  for (int number = 1; number <= steps; ++number) {
    const int kind = same() % 3;
    const size_t length = same() % 8 == 0 ? same() % 700'000 : same() % 300;
    engine.submit(pending.emplace_back(makeStep(number, rank, kind, length, same() % 2)));
    if (own() % 4 == 0) engine.watch(pending.back(), [] {});
    if (own() % 3 != 0 && number < steps) continue;
    std::ranges::shuffle(pending, own);
    for (const Requests& step : std::exchange(pending, {})) {
      if (own() % 2 == 0 || !engine.poll(step)) engine.wait(step, {});
      for (const auto& request : step) {
        const auto& call = static_cast<Call&>(*request);
        wrong += call.output != call.expected || !call.error.empty();
      }
    }
  }
  return wrong;
}

}  // namespace

int main(int, char** arguments) {
  const int file = system::makeMemoryFile(Table::bytesFor(kRanks));
  const auto table = std::make_shared<const Table>(file, kRanks);
  std::atomic<int> wrong = 0;
  std::vector<std::thread> ranks;
  for (int rank = 0; rank < kRanks; ++rank) {
    ranks.emplace_back([&, rank] { wrong += runRank(table, rank, std::atoi(arguments[1])); });
  }
  for (std::thread& rank : ranks) rank.join();
  std::printf("%d wrong\n", wrong.load());
}

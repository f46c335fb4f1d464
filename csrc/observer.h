// All that a call's path has to do with Python. Nothing else on it takes the GIL.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

namespace fakepg {

class Backend;
struct Op;

namespace observer {

// Whether anything listens. While it is false, `observe` need not be called.
inline std::atomic<bool> active = false;

// The later events of a call. `Listener` in fakepg/_backend/listeners.py says when each happens.
enum class Event { completed, waited };

// Tells those events to the listeners that saw the call start. It keeps no tensor alive.
class Reporter {
 public:
  virtual ~Reporter() = default;
  virtual void report(Event event) const = 0;
};

struct Observed {
  int64_t number = -1;                       // among the calls of this process
  std::shared_ptr<const Reporter> reporter;  // null if no listener wants the later events
};

// Tells the listeners that the call starts.
Observed observe(const Backend& group, const Op& op);

// Throws if the calling thread is inside one of torch's calls that receive a Python object.
void refuseObjectCall();

// The user's line that made the call with this number.
std::string placeOf(int64_t call);

// Throws what Python sees as a DesertionError, also from inside autograd's engine.
[[noreturn]] void raiseDesertion(std::string message);

// The number of the backward pass that this thread runs, or -1.
int backwardPass();
inline bool inBackward() { return backwardPass() != -1; }

// Lets go of the GIL while it lives, if this thread holds it. Some of torch's bindings keep it.
class WithoutGil {
 public:
  WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  void* saved_;
};

}  // namespace observer
}  // namespace fakepg

#include "folds.h"

#include <stdexcept>
#include <type_traits>

namespace fakepg::world {
namespace {

template <typename Number, Combine how>
Number combined(Number a, Number b) {
  if constexpr (how == Combine::min) {
    return b < a || b != b ? b : a;
  } else if constexpr (how == Combine::max) {
    return b > a || b != b ? b : a;
  } else if constexpr (std::is_integral_v<Number>) {
    using Wrapping = std::conditional_t<sizeof(Number) == 8, uint64_t, uint32_t>;
    const Wrapping x = a, y = b;
    return how == Combine::sum       ? x + y
           : how == Combine::product ? x * y
           : how == Combine::bitAnd  ? x & y
           : how == Combine::bitOr   ? x | y
                                     : x ^ y;
  } else {
    return how == Combine::sum ? a + b : a * b;
  }
}

template <typename Number, Combine how>
void fold(std::byte* total, const std::byte* next, size_t bytes) {
  Number* __restrict totals = reinterpret_cast<Number*>(total);
  const Number* __restrict others = reinterpret_cast<const Number*>(next);
  for (size_t i = 0; i < bytes / sizeof(Number); ++i) {
    totals[i] = combined<Number, how>(totals[i], others[i]);
  }
}

template <typename Number>
Fold foldOf(Combine how) {
  using enum Combine;
  switch (how) {
    case sum:
      return fold<Number, sum>;
    case product:
      return fold<Number, product>;
    case min:
      return fold<Number, min>;
    case max:
      return fold<Number, max>;
    case bitAnd:
      return fold<uint8_t, bitAnd>;
    case bitOr:
      return fold<uint8_t, bitOr>;
    default:
      return fold<uint8_t, bitXor>;
  }
}

}  // namespace

Fold foldFor(c10::ScalarType dtype, Combine combine) {
  using enum c10::ScalarType;
  switch (dtype) {
    case Bool:
      return foldOf<uint8_t>(combine == Combine::sum ? Combine::max : combine);
    case Byte:
      return foldOf<uint8_t>(combine);
    case Char:
      return foldOf<int8_t>(combine);
    case Short:
      return foldOf<int16_t>(combine);
    case UInt16:
      return foldOf<uint16_t>(combine);
    case Int:
      return foldOf<int32_t>(combine);
    case UInt32:
      return foldOf<uint32_t>(combine);
    case Long:
      return foldOf<int64_t>(combine);
    case UInt64:
      return foldOf<uint64_t>(combine);
    case BFloat16:
      return foldOf<c10::BFloat16>(combine);
    case Float8_e4m3fn:
      return foldOf<c10::Float8_e4m3fn>(combine);
    case Float8_e5m2:
      return foldOf<c10::Float8_e5m2>(combine);
    // Complex numbers are only ever summed.
    case Half:
    case ComplexHalf:
      return foldOf<c10::Half>(combine);
    case Float:
    case ComplexFloat:
      return foldOf<float>(combine);
    case Double:
    case ComplexDouble:
      return foldOf<double>(combine);
    default:
      throw std::runtime_error(std::string("there is no reduction for ") + c10::toString(dtype));
  }
}

}  // namespace fakepg::world

#include "libs/fourier/line_plan.h"

#include <algorithm>

namespace keyrail::fourier {

template <typename T>
LinePlan<T>::LinePlan(const BundleLoops<T>& loops, const Transform& transform)
    : loops_(loops),
      transform_(transform),
      chirp_(HasSmallFactors(transform.length)
                 ? std::nullopt
                 : std::make_optional<Chirp<T>>(loops, transform, /*unit=*/64)),
      split_(loops, chirp_ ? Transform{chirp_->padded_length()} : transform) {
  if (chirp_) back_.emplace(loops, Transform{chirp_->padded_length(), /*inverse=*/true});
}

template <typename T>
int64_t LinePlan<T>::between_size() const {
  return split_.between_size() + (chirp_ ? 2 * chirp_->padded_length() : 0);
}

template <typename T>
int64_t LinePlan<T>::table_bytes() const {
  return split_.table_bytes() + (chirp_ ? chirp_->table_bytes() + back_->table_bytes() : 0);
}

template <typename T>
void LinePlan<T>::Modulate(Complex* padded, const T* in, int64_t begin, int64_t end) const {
  const Complex* factors = chirp_->factors.data();
  const int64_t given = std::clamp(transform_.inputs(), begin, end);
  std::fill(padded + given, padded + end, Complex());
  if (given == begin) return;
  if (transform_.real && !transform_.inverse) {
    for (int64_t k = begin; k < given; ++k) padded[k] = in[k] * factors[k];
    return;
  }
  // In half a spectrum, a term stands for its conjugate too, unless it is its own.
  loops_.multiply_arrays(padded + begin, reinterpret_cast<const Complex*>(in) + begin,
                         factors + begin, given - begin, transform_.real ? 2 : 1);
  for (const int64_t k : {begin, given - 1}) {
    if (transform_.real && 2 * k % transform_.length == 0) padded[k] = in[2 * k] * factors[k];
  }
}

template <typename T>
void LinePlan<T>::Demodulate(T* out, const Complex* padded, T scale, int64_t begin,
                             int64_t end) const {
  const Complex* factors = chirp_->factors.data();
  if (transform_.real && transform_.inverse) {
    for (int64_t k = begin; k < end; ++k) {
      out[k] =
          (padded[k].real() * factors[k].real() - padded[k].imag() * factors[k].imag()) * scale;
    }
    return;
  }
  loops_.multiply_arrays(reinterpret_cast<Complex*>(out) + begin, padded + begin, factors + begin,
                         end - begin, scale);
  for (const int64_t k : {begin, end - 1}) {
    if (transform_.real && 2 * k % transform_.length == 0) out[2 * k + 1] = 0;
  }
}

template <typename T>
void LinePlan<T>::Run(T* out, const T* in, T scale, T* between, const Share<T>& share) const {
  if (!chirp_) return split_.Run(out, in, scale, between, share);
  const auto in_pieces = [&](int64_t count, const auto& body) {
    constexpr int64_t kPiece = 4096;
    const auto task = [&](int64_t i, T*) { body(i * kPiece, std::min((i + 1) * kPiece, count)); };
    share(RoundUp(count, kPiece) / kPiece, std::cref(task));
  };
  T* reals = between + split_.between_size();
  auto* padded = reinterpret_cast<Complex*>(reals);
  const int64_t longer = chirp_->padded_length();
  in_pieces(longer, [&](int64_t begin, int64_t end) { Modulate(padded, in, begin, end); });
  split_.Run(reals, reals, 1, between, share);
  in_pieces(longer, [&](int64_t begin, int64_t end) {
    loops_.multiply_arrays(padded + begin, padded + begin, &chirp_->spectrum[begin], end - begin,
                           1);
  });
  back_->Run(reals, reals, 1, between, share);
  in_pieces(transform_.outputs(),
            [&](int64_t begin, int64_t end) { Demodulate(out, padded, scale, begin, end); });
}

template class LinePlan<float>;
template class LinePlan<double>;

}  // namespace keyrail::fourier

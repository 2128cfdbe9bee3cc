// Narrow elements that travel side by side in a 32-bit word, the first lowest.
#pragma once

#include "lib/ir/expr.h"

namespace kiln::gpu {

constexpr int kWordBytes = 4;

inline Expr unpackWord(Expr word, DType dtype, int position) {
  if (word->dtype == dtype) return word;
  const Expr bits =
      cast(unsignedTypeOf(dtype), position == 0 ? word : word >> (position * bytesOf(dtype) * 8));
  return dtype == DType::Bool ? cast(dtype, bits) : bitcast(dtype, bits);
}

inline Expr packWord(const Exprs& elements) {
  if (elements.size() == 1) return elements[0];
  const DType dtype = elements[0]->dtype;
  Expr word;
  for (int i = 0; i < std::ssize(elements); ++i) {
    const Expr bits =
        cast(DType::U32, dtype == DType::Bool ? elements[i] : bitcast(unsignedTypeOf(dtype), elements[i]));
    word = i == 0 ? bits : word | bits << (i * bytesOf(dtype) * 8);
  }
  return word;
}

/// `count` words from four times as many bytes, or from one byte that stands for them all.
inline Expr wordsOf(Expr bytes, int count) {
  Exprs words;
  for (int word = 0; word < count; ++word) {
    Exprs four;
    for (int i = 0; i < kWordBytes; ++i) four.push_back(extract(bytes, word * kWordBytes + i));
    words.push_back(packWord(four));
  }
  return pack(words);
}

}  // namespace kiln::gpu

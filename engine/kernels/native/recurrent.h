// The kernels of recurrent layers: a causal convolution, and the delta rule's or Mamba-2's scan.
//
// The scan works in chunks of one page. With S the state before the page, and for its token j the
// key k[j], the update u[j] and the log G[j] of the decay so far, the state after j is
//     e^G[j] S + sum over i <= j of e^(G[j] - G[i]) k[i] x u[i].
// So a prompt's products with S are matrix products, and S is written once a page. A decode step
// is the same sum for one token: it reads S once and writes only its own k, u and G.

// A state block, as one array of floats over its pages. A missing one reads as zeros.
class StateBlock {
 public:
  StateBlock(const States& states, int64_t index)
      : states_(states), pages_(index < 0 ? nullptr : states.pages + index * states.block_pages) {}

  explicit operator bool() const { return pages_; }

  void read(float* to, int64_t first, int64_t count) const {
    if (!pages_) return void(std::fill_n(to, count, 0.0f));
    for_runs(first, count, [&](float* run, int64_t size) { to = std::copy_n(run, size, to); });
  }

  void write(int64_t first, const float* from, int64_t count) const {
    if (!pages_) return;
    for_runs(first, count, [&](float* run, int64_t size) { std::copy_n(from, size, run), from += size; });
  }

  void find_rows(float** rows, int64_t first, int64_t count, int64_t width) const {
    for_runs(first, count * width, [&](float* run, int64_t size) {
      for (int64_t i = 0; i < size; i += width) *rows++ = run + i;
    });
  }

 private:
  template <class Function>
  INLINE void for_runs(int64_t first, int64_t count, Function function) const {
    const int32_t* page = pages_ + first / states_.page_floats;
    for (int64_t skip = first % states_.page_floats; count > 0; skip = 0) {
      const int64_t size = std::min(count, states_.page_floats - skip);
      function(reinterpret_cast<float*>(states_.data + *page++ * states_.page_bytes) + skip, size);
      count -= size;
    }
  }

  const States& states_;
  const int32_t* pages_;
};

INLINE bool starts_sequence(const Batch& batch, int64_t row) {
  return row == 0 || batch.tables[row - 1] != batch.tables[row];
}

// How many tokens in the log of a sequence's `previous` block come before its first row.
INLINE int64_t logged_before(const States& states, const Batch& batch, int64_t row) {
  return states.previous[row] == states.own[row] ? batch.positions[row] % kPageTokens : kPageTokens;
}

void causal_conv(const CausalConv& a) {
  const int64_t behind = a.size - 1, width = a.width;
  parallel(a.batch.rows, [&](int64_t row, int) {
    static thread_local std::vector<float> storage;
    static thread_local std::vector<const float*> inputs;  // oldest first
    inputs.resize(a.size);
    int64_t first = row;
    while (row - first < behind && !starts_sequence(a.batch, first)) --first;
    const int64_t stored = behind - (row - first);
    float* history = scratch(storage, behind * width);
    if (stored) {
      const int64_t slot = logged_before(a.states, a.batch, first) + row - first;
      StateBlock(a.states, a.states.previous[first]).read(history, a.states.inputs + slot * width, stored * width);
    }
    for (int64_t i = 0; i < a.size; ++i) {
      inputs[i] = i < stored ? history + i * width : a.x + (row - behind + i) * width;
    }

    const float* const* from = inputs.data();
    for (int64_t column = 0; column < width; column += kLanes) {
      const int64_t left = width - column;
      Floats total = load_up_to(a.weights + a.size * width + column, left);
      for (int64_t i = 0; i < a.size; ++i) {
        const Floats weight = load_up_to(a.weights + i * width + column, left);
        total = multiply_add(weight, load_up_to(from[i] + column, left), total);
      }
      store_up_to(a.out + row * width + column, times_sigmoid(total, total), left);
    }

    const StateBlock own(a.states, a.states.own[row]);
    const int64_t slot = a.batch.positions[row] % kPageTokens;
    for (int64_t i = slot ? behind : 0; i < a.size; ++i) {
      own.write(a.states.inputs + (slot + i) * width, from[i], width);
    }
  });
}

// Calls finish(row, column, sums) with each vector of x times the matrix whose rows are `lines`.
template <int Rows, int Vectors, bool Whole, class Finish>
INLINE void product_tile(const float* x, int64_t stride, float* const* lines, int64_t depth,
                         int64_t column, int64_t width, const Finish& finish) {
  Floats sums[Rows][Vectors] = {};
  for (int64_t i = 0; i < depth; ++i) {
    const float* line = lines[i] + column;
    add_products(
        sums, [&](int row) { return x[row * stride + i]; },
        [&](int v) { return Whole ? load(line + v * kLanes) : load_up_to(line, width - column); });
  }
  UNROLL for (int row = 0; row < Rows; ++row) {
    UNROLL for (int v = 0; v < Vectors; ++v) finish(row, column + v * kLanes, sums[row][v]);
  }
}

template <int MostRows, class Finish>
INLINE void product(const float* x, int64_t stride, int64_t rows, float* const* lines, int64_t depth,
                    int64_t width, const Finish& finish) {
  for (int64_t first = 0; first < rows; first += MostRows) {
    with_constant<MostRows>(std::min<int64_t>(rows - first, MostRows), [&](auto count) {
      constexpr int kRows = count(), kVectors = tile_vectors(kRows);
      const auto own = [&](int row, int64_t column, Floats sums) { finish(first + row, column, sums); };
      const float* tile = x + first * stride;
      int64_t column = 0;
      for (; column + kVectors * kLanes <= width; column += kVectors * kLanes) {
        product_tile<kRows, kVectors, true>(tile, stride, lines, depth, column, width, own);
      }
      for (; column < width; column += kLanes) {
        product_tile<kRows, 1, false>(tile, stride, lines, depth, column, width, own);
      }
    });
  }
}

// One head's way through one sequence's rows.
class HeadScan {
 public:
  HeadScan(const Scan& a, int64_t head)
      : a_(a), head_(head), key_head_(head / (a.heads / a.key_heads)), dk_(a.key_dim), dv_(a.value_dim),
        padded_(round_up(dv_, kLanes)) {
    static thread_local std::vector<float> storage;
    static thread_local std::vector<float*> pointers;
    keys_ = scratch(storage, kPageTokens * (4 * dk_ + 3 * padded_) + dk_ * dv_);
    scaled_keys_ = keys_ + kPageTokens * dk_;
    inputs_ = scaled_keys_ + kPageTokens * dk_;
    products_ = inputs_ + 2 * kPageTokens * dk_;
    float* updates = products_ + 2 * kPageTokens * padded_;
    spare_state_ = updates + kPageTokens * padded_;
    pointers.resize(3 * dk_);
    state_ = pointers.data(), next_state_ = state_ + dk_, key_lines_ = next_state_ + dk_;
    for (int64_t i = 0; i < dk_; ++i) key_lines_[i] = keys_ + i * kPageTokens;
    for (int64_t i = 0; i < kPageTokens; ++i) updates_[i] = updates + i * padded_;
  }

  void run(int64_t row, int64_t end) {
    const States& states = a_.states;
    const StateBlock previous(states, states.previous[row]);
    const int64_t logged = logged_before(states, a_.batch, row);
    find_state(state_, previous);
    if (!previous) std::fill_n(spare_state_, dk_ * dv_, 0.0f);
    read_log(previous, logged);
    for (bool is_full = logged == kPageTokens; row < end; is_full = true) {
      const StateBlock own(states, states.own[row]);
      const int64_t slot = a_.batch.positions[row] % kPageTokens;
      const int64_t count = std::min(end - row, kPageTokens - slot);
      if (is_full) turn_page(own);
      add_tokens(own, row, slot, count);
      row += count;
    }
  }

 private:
  int64_t key_place(int64_t slot) const { return a_.states.keys + (slot * a_.key_heads + key_head_) * dk_; }
  int64_t update_place(int64_t slot) const { return a_.states.updates + (head_ * kPageTokens + slot) * dv_; }
  int64_t decay_place(int64_t slot) const { return a_.states.decays + head_ * kPageTokens + slot; }

  void find_state(float** rows, const StateBlock& block) const {
    if (block) return block.find_rows(rows, a_.states.state + head_ * dk_ * dv_, dk_, dv_);
    for (int64_t i = 0; i < dk_; ++i) rows[i] = spare_state_ + i * dv_;
  }

  void set_key(int64_t slot, const float* key) {
    for (int64_t i = 0; i < dk_; ++i) keys_[i * kPageTokens + slot] = key[i];
  }

  void read_log(const StateBlock& block, int64_t count) {
    block.read(decays_, decay_place(0), count);
    for (int64_t slot = 0; slot < count; ++slot) {
      block.read(updates_[slot], update_place(slot), dv_);
      block.read(inputs_, key_place(slot), dk_);
      set_key(slot, inputs_);
    }
  }

  // How much is left, after the token at `slot`, of each update up to it.
  void weigh(float* weights, int64_t slot) const {
    for (int i = 0; i < kPageTokens; i += kLanes) {
      store(weights + i, exponential(decays_[slot] - load(decays_ + i)));
    }
  }

  // Adds a full log to the state, which goes to the next page's block if there is one.
  void turn_page(const StateBlock& next) {
    alignas(64) float weights[kPageTokens];
    weigh(weights, kPageTokens - 1);
    for (int64_t i = 0; i < dk_ * kPageTokens; i += kLanes) {
      store(scaled_keys_ + i, load(keys_ + i) * load(weights + i % kPageTokens));
    }
    find_state(next_state_, next);
    const Floats decay = exponential(splat(decays_[kPageTokens - 1]));
    product<kQueryTile>(scaled_keys_, kPageTokens, dk_, updates_, kPageTokens, dv_,
                        [&](int64_t i, int64_t column, Floats sums) {
      const Floats old = load_up_to(state_[i] + column, dv_ - column);
      store_up_to(next_state_[i] + column, multiply_add(decay, old, sums), dv_ - column);
    });
    std::swap(state_, next_state_);
  }

  void copy_input(float* to, const float* from, float length) const {
    const float scale = a_.is_delta ? length / std::sqrt(mean_square(from, dk_) * dk_ + 1e-6f) : 1;
    for (int64_t i = 0; i < dk_; ++i) to[i] = from[i] * scale;
  }

  void add_tokens(const StateBlock& own, int64_t first, int64_t first_slot, int64_t count) {
    const int64_t keys_size = a_.key_heads * dk_, width = 2 * keys_size + a_.heads * dv_;
    // `inputs_` has the queries, and then the keys. Only the delta rule needs keys times the state.
    for (int64_t i = 0; i < count; ++i) {
      const float* query = a_.qkv + (first + i) * width + key_head_ * dk_;
      float* key = inputs_ + (count + i) * dk_;
      copy_input(inputs_ + i * dk_, query, 1 / std::sqrt(float(dk_)));
      copy_input(key, query + keys_size, 1);
      set_key(first_slot + i, key);
      if (head_ % (a_.heads / a_.key_heads) == 0) own.write(key_place(first_slot + i), key, dk_);
    }
    const int64_t rows = count * (1 + a_.is_delta);
    alignas(64) float dots[2 * kPageTokens][kPageTokens];
    product<kQueryTile>(inputs_, dk_, rows, state_, dk_, dv_, [&](int64_t i, int64_t column, Floats sums) {
      store(products_ + i * padded_ + column, sums);
    });
    product<kQueryTile>(inputs_, dk_, rows, key_lines_, dk_, kPageTokens,
                        [&](int64_t i, int64_t column, Floats sums) { store(dots[i] + column, sums); });

    const float rate = a_.by_head[head_], bias = a_.by_head[a_.heads + head_];
    const Floats skip = splat(a_.by_head[2 * a_.heads + head_]);
    for (int64_t i = 0, slot = first_slot; i < count; ++i, ++slot) {
      const float* gates = a_.gates + (first + i) * a_.heads * (1 + a_.is_delta) + head_;
      const float* value = a_.qkv + (first + i) * width + 2 * keys_size + head_ * dv_;
      const float raw = gates[0] + bias, step = raw > 20 ? raw : std::log1p(std::exp(raw));
      decays_[slot] = rate * step + (slot ? decays_[slot - 1] : 0);
      const Floats decay = exponential(splat(decays_[slot]));
      alignas(64) float weights[kPageTokens], shares[kPageTokens];
      weigh(weights, slot);
      // Calls finish with input `row` times the state, of whose log only `tokens` count.
      const auto recall = [&](int64_t row, int64_t tokens, auto finish) {
        for (int64_t j = 0; j < tokens; ++j) shares[j] = weights[j] * dots[row][j];
        product<1>(shares, 0, 1, updates_, tokens, dv_, [&](int64_t, int64_t column, Floats sums) {
          const Floats known = multiply_add(decay, load(products_ + row * padded_ + column), sums);
          finish(column, known, load_up_to(value + column, dv_ - column));
        });
      };
      float *update = updates_[slot], *out = a_.out + ((first + i) * a_.heads + head_) * dv_;
      if (a_.is_delta) {
        const float beta = 1 / (1 + std::exp(-gates[a_.heads]));
        recall(count + i, slot, [&](int64_t column, Floats known, Floats values) {
          store(update + column, (values - known) * beta);
        });
      } else {
        for (int64_t j = 0; j < dv_; ++j) update[j] = value[j] * step;
      }
      recall(i, slot + 1, [&](int64_t column, Floats known, Floats values) {
        store_up_to(out + column, multiply_add(skip, values, known), dv_ - column);
      });
      own.write(update_place(slot), update, dv_);
    }
    own.write(decay_place(first_slot), decays_ + first_slot, count);
  }

  const Scan& a_;
  const int64_t head_, key_head_, dk_, dv_, padded_;
  float *keys_, *scaled_keys_;  // [key_dim][token]
  float *inputs_, *products_, *spare_state_;
  float **state_, **next_state_, **key_lines_;  // a pointer to each row
  float* updates_[kPageTokens];
  alignas(64) float decays_[kPageTokens] = {};
};

void scan(const Scan& a) {
  static std::vector<int64_t> starts;
  starts.clear();
  for (int64_t row = 0; row <= a.batch.rows; ++row) {
    if (row == a.batch.rows || starts_sequence(a.batch, row)) starts.push_back(row);
  }
  parallel((starts.size() - 1) * a.heads, [&](int64_t task, int) {
    HeadScan(a, task % a.heads).run(starts[task / a.heads], starts[task / a.heads + 1]);
  });
}

// How weights are packed.
//
// A panel is two vectors of outputs wide, and has a line for each input. A gated panel holds one
// vector of gate rows and the matching up rows. A bf16 line interleaves its two vectors, which then
// widen with one shift and one mask.
//
// A core reads several runs of memory at once much faster than one. So the lines are dealt, a few at
// a time, to kPlanes planes, and a product that goes from panel to panel reads that many runs.
//
// In an int8 matrix a line holds a pair of inputs. Each output has a bf16 scale for each group of
// inputs. The scales follow the planes, a line for each group of each panel.

constexpr int kPanel = 2 * kLanes;
constexpr int kDepth = std::max(kLanes, 8);  // a panel's lines are padded to a multiple of this
constexpr int kPlanes = 4, kDealt = kDepth / kPlanes;
constexpr int kGroup = 64, kGroupLines = kGroup / 2;

int64_t panel_outputs(const Matrix& matrix) { return matrix.gated() ? kLanes : kPanel; }
int64_t panels(const Matrix& matrix) { return divide_up(matrix.outputs, panel_outputs(matrix)); }
// The lines of a panel.
int64_t depth(const Matrix& matrix) {
  return matrix.type == Type::int8 ? round_up(matrix.inputs, kGroup) / 2
                                   : round_up(matrix.inputs, kDepth);
}

template <class Weight>
constexpr int place_in_line(int column) {
  return std::is_same_v<Weight, BFloat> ? column % kLanes * 2 + column / kLanes : column;
}

template <class Weight>
struct Panel {
  Weight* start;  // in the first plane
  BFloat* scales;
  int64_t lines, plane;

  Panel(const Matrix& matrix, int64_t expert, int64_t index)
      : lines(depth(matrix)), plane(panels(matrix) * lines / kPlanes * kPanel) {
    Weight* data = reinterpret_cast<Weight*>(matrix.data + expert * matrix.bytes);
    start = data + index * lines / kPlanes * kPanel;
    scales = reinterpret_cast<BFloat*>(data + kPlanes * plane);
    if (matrix.type == Type::int8) scales += index * lines / kGroupLines * kPanel;
  }

  Weight& at(uint64_t line, int column) const {
    const int64_t in_plane = line / kDepth * kDealt + line % kDealt;
    return start[line / kDealt % kPlanes * plane + in_plane * kPanel + place_in_line<Weight>(column)];
  }
  BFloat& scale(int64_t group, int column) const {
    return scales[group * kPanel + place_in_line<BFloat>(column)];
  }
};

template <class Function>
void with_weight_type(const Matrix& matrix, Function function) {
  if (matrix.type == Type::int8) function(static_cast<Pair*>(nullptr));
  with_type(matrix.type, function);
}

// Calls place(column, row of weights, first input, end) for all of a panel, a cached part at a time.
template <class Source, class Place>
void for_parts(const Pack& a, int64_t panel, Place place) {
  const Matrix& matrix = a.matrix;
  for (int64_t start = 0; start < matrix.inputs; start += kGroup) {
    for (int column = 0; column < kPanel; ++column) {
      const int64_t output = panel * panel_outputs(matrix) + column % panel_outputs(matrix);
      if (output >= matrix.outputs) continue;
      const char* source = matrix.gated() && column >= kLanes ? a.up_weights : a.weights;
      place(column, reinterpret_cast<const Source*>(source) + output * matrix.inputs, start,
            std::min(matrix.inputs, start + kGroup));
    }
  }
}

template <class Source>
void quantize_group(const Panel<Pair>& to, int column, const Source* row, int64_t start, int64_t end) {
  Source padded[kGroup] = {};
  std::copy(row + start, row + end, padded);
  float values[kGroup];
  for (int i = 0; i < kGroup; i += kLanes) store(values + i, load(padded + i));
  BFloat& stored = to.scale(start / kGroup, column);
  narrow(&stored, largest_magnitude(values, kGroup) / 127);
  const float scale = widen(stored);
  if (!(scale > 0)) return;
  int8_t bytes[kGroup];
  for (int i = 0; i < kGroup; i += kLanes) {
    const Floats ratios = larger(splat(-127.0f), -larger(splat(-127.0f), -load(values + i) / scale));
    const Ints whole = nearest(ratios);
    for (int lane = 0; lane < kLanes; ++lane) bytes[i + lane] = int8_t(whole[lane]);
  }
  for (int i = 0; i < kGroup; i += 2) to.at((start + i) / 2, column) = {{bytes[i], bytes[i + 1]}};
}

// The target must be zeroed: padding is not written.
void pack(const Pack& a) {
  with_type(a.source, [&](auto* type) {
    using Source = std::remove_pointer_t<decltype(type)>;
    parallel(panels(a.matrix), [&](int64_t index, int) {
      if (a.matrix.type == Type::int8) {
        const Panel<Pair> to(a.matrix, 0, index);
        for_parts<Source>(a, index, [&](auto... part) { quantize_group(to, part...); });
        return;
      }
      const Panel<Source> to(a.matrix, 0, index);
      for_parts<Source>(a, index, [&](int column, const Source* row, int64_t start, int64_t end) {
        for (int64_t input = start; input < end; ++input) to.at(input, column) = row[input];
      });
    });
  });
}

// Reads rows back out of the packed matrix, so that tied embeddings are stored once.
void embed(const Embed& a) {
  with_weight_type(a.matrix, [&](auto* type) {
    using Weight = std::remove_pointer_t<decltype(type)>;
    for_rows(a.rows, [&](int64_t row) {
      const Panel<Weight> from(a.matrix, 0, a.ids[row] / kPanel);
      const int column = a.ids[row] % kPanel;
      for (int64_t i = 0; i < a.matrix.inputs; ++i) {
        float value;
        if constexpr (std::is_same_v<Weight, Pair>) {
          value = from.at(i / 2, column).values[i % 2] * widen(from.scale(i / kGroup, column));
        } else {
          value = widen(from.at(i, column));
        }
        a.out[row * a.matrix.inputs + i] = value * float(a.scale);
      }
    });
  });
}

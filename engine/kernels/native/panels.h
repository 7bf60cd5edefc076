// Finds weights in a packed matrix, whose layout ../panels.py describes and writes.

constexpr int kPanel = 2 * kLanes;
constexpr int kPlanes = 4;
// A round is one turn in each plane. Of plain weights it has kDepth lines, and a turn kDealt.
constexpr int kDepth = std::max(kLanes, 8), kDealt = kDepth / kPlanes;
// Of quantized weights a turn has kTurn columns, and a round kRound.
constexpr int kTurn = 16, kRound = kPlanes * kTurn;

// Twice each e2m1 value, plus kFloat4Zero.
constexpr int kFloat4Zero = 12;
constexpr uint8_t kFloat4Codes[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

constexpr int bits_of(Type type) {
  if (type == Type::float32) return 32;
  if (type == Type::int4 || type == Type::float4) return 4;
  return type == Type::int8 || type == Type::float8 ? 8 : 16;
}

constexpr int default_zero(Type code) {
  if (code == Type::float4) return kFloat4Zero;
  return code == Type::float8 ? 0 : 1 << (bits_of(code) - 1);
}

// The sizes that all of a matrix's panels have.
struct Geometry {
  int64_t panel_outputs, panels;
  int64_t line_inputs, turn_inputs;
  int64_t depth;  // the columns, with their padding
  int64_t turn_bytes, plane_bytes;
  int64_t groups = 0;
  int64_t span = 0;  // this many columns are summed before a scale is applied

  explicit Geometry(const Matrix& matrix) {
    panel_outputs = matrix.gated() ? kLanes : kPanel;
    panels = divide_up(matrix.outputs, panel_outputs);
    line_inputs = matrix.row_type == Type::float32 ? 1 : matrix.row_type == Type::bfloat16 ? 2 : 4;
    turn_inputs = matrix.scales ? kTurn : kDealt * line_inputs;
    depth = round_up(matrix.columns, kPlanes * turn_inputs);
    turn_bytes = turn_inputs * kPanel * bits_of(matrix.type) / 8;
    plane_bytes = panels * panel_bytes();
    if (matrix.scales) groups = divide_up(depth, matrix.group), span = std::gcd(matrix.group, kRound);
  }

  int64_t panel_bytes() const { return depth / (kPlanes * turn_inputs) * turn_bytes; }  // in a plane
};

struct Panel {
  const Matrix& matrix;
  const Geometry& geometry;
  const char *start, *scales;  // the first is in the first plane
  const uint8_t* zeros;
  const float* row_scales;

  Panel(const Matrix& matrix, const Geometry& geometry, int64_t expert, int64_t index)
      : matrix(matrix), geometry(geometry) {
    const int64_t first = (expert * geometry.panels + index) * kPanel;
    start = matrix.data + expert * kPlanes * geometry.plane_bytes + index * geometry.panel_bytes();
    scales = matrix.scales + first * geometry.groups * bits_of(matrix.scale_type) / 8;
    zeros = matrix.zeros ? matrix.zeros + first * geometry.groups : nullptr;
    row_scales = matrix.row_scales ? matrix.row_scales + first : nullptr;
  }

  // Returns one weight. `place` is its output's among the panel's.
  float at(int64_t column, int place) const {
    const int64_t turn = column / geometry.turn_inputs, width = geometry.line_inputs;
    const int64_t line = column % geometry.turn_inputs / width;
    const char* data = start + turn % kPlanes * geometry.plane_bytes + turn / kPlanes * geometry.turn_bytes;
    int64_t in_line = column % width;
    if (matrix.row_type == Type::int16) in_line = in_line % 2 * 2 + in_line / 2;
    const bool interleaved = matrix.type == Type::bfloat16 && width == 1;
    const int64_t lane = interleaved ? place % kLanes * 2 + place / kLanes : place;
    float value = 0;
    with_type_or_fp8(matrix.type, [&](auto* type) {
      const int64_t index = (line * kPanel + lane) * width + in_line;
      value = widen(read<std::remove_pointer_t<decltype(type)>>(data + index * sizeof *type));
    });
    if (!matrix.scales) return value;

    const int64_t group = column / matrix.group * kPanel + place;
    if (matrix.type == Type::int8) {
      value = uint8_t(data[(line * kPanel + place) * width + in_line]);
    } else if (matrix.type != Type::float8) {
      const int code = data[(line * kLanes + place % kLanes) * width + in_line] >> place / kLanes * 4 & 15;
      value = matrix.type == Type::float4 ? kFloat4Codes[code] : code;
    }
    value -= zeros ? zeros[group] : default_zero(matrix.type);
    with_type_or_fp8(matrix.scale_type, [&](auto* type) {
      value *= widen(read<std::remove_pointer_t<decltype(type)>>(scales + group * sizeof *type));
    });
    return row_scales ? value * row_scales[place] : value;
  }
};

// Reads rows back out of the packed matrix, so that tied embeddings are stored once.
void embed(const Embed& a) {
  const Geometry geometry(a.matrix);
  for_rows(a.rows, [&](int64_t row) {
    const Panel from(a.matrix, geometry, 0, a.ids[row] / kPanel);
    for (int64_t column = 0; column < a.matrix.columns; ++column) {
      const int64_t input = a.matrix.order ? a.matrix.order[column] : column;
      if (input < 0) continue;
      a.out[row * a.matrix.inputs + input] = from.at(column, a.ids[row] % kPanel) * float(a.scale);
    }
  });
}

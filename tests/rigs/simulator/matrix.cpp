// Matrix instructions, from where each lane's registers lie in A, B and D.
#include "machine.hpp"

namespace sim {
namespace {

struct Operands {
  const Instruction* instruction;
  const void *a, *b;
  void* d;
  float scale_a, scale_b;
};

// `line` is a row of A or a column of B.
struct Place {
  int line, k;
};

float e4m3(unsigned char bits, bool fnuz) {
  if (fnuz ? bits == 0x80 : (bits & 0x7f) == 0x7f) return __builtin_nanf("");
  int exponent = bits >> 3 & 15, mantissa = bits & 7;
  float magnitude = (exponent ? (8 + mantissa) << (exponent - 1) : mantissa) / (fnuz ? 1024.f : 512.f);
  return bits & 0x80 ? -magnitude : magnitude;
}

float e2m1(unsigned bits) {
  unsigned size = bits & 7;
  return (size < 2 ? size : (2 + size % 2) << (size / 2 - 1)) * (bits & 8 ? -0.5f : 0.5f);
}

int operand_elements(const Instruction& op, int lines) {
  return op.lanes == Lanes::wmma_rdna3 ? op.k : lines * op.k / shape.wave_size;
}

Place operand_place(const Instruction& op, int lines, int lane, int index) {
  int per_lane = operand_elements(op, lines), packed = 4 / bytes_of(op.format);
  switch (op.lanes) {
    case Lanes::mfma: return {lane % lines, lane / lines * per_lane + index};
    case Lanes::wmma_rdna3: return {lane % 16, index};
    case Lanes::wmma_rdna4: {
      int run = 2 * packed;
      return {lane % 16, index / run * 2 * run + lane / 16 * run + index % run};
    }
    case Lanes::mma_sync: {
      int reg = index / packed, halves = lines / 8;
      return {lane / 4 + reg % halves * 8, (reg / halves * 4 + lane % 4) * packed + index % packed};
    }
  }
}

struct Cell {
  int row, column;
};

Cell result_cell(const Instruction& op, int lane, int index) {
  switch (op.lanes) {
    case Lanes::mfma: return {(index / 4 * (64 / op.n) + lane / op.n) * 4 + index % 4, lane % op.n};
    case Lanes::wmma_rdna3: return {2 * index + lane / 16, lane % 16};
    case Lanes::wmma_rdna4: return {lane / 16 * 8 + index, lane % 16};
    case Lanes::mma_sync: return {lane / 4 + index / 2 * 8, lane % 4 * 2 + index % 2};
  }
}

void check_replicas(Operands** lanes, int bytes) {
  for (int lane = 0; lane < 16; lane++) {
    Operands &low = *lanes[lane], &high = *lanes[lane + 16];
    if (__builtin_memcmp(low.a, high.a, bytes) || __builtin_memcmp(low.b, high.b, bytes))
      fault("divergence: lanes %d and %d must hold the same operands", lane, lane + 16);
  }
}

void run_multiply(void** requests) {
  auto lanes = reinterpret_cast<Operands**>(requests);
  const Instruction op = *lanes[0]->instruction;
  if (op.lanes == Lanes::wmma_rdna3) check_replicas(lanes, op.k * bytes_of(op.format));
  static float a[128][32], b[128][32], product[32][32];
  for (int lane = 0; lane < shape.wave_size; lane++) {
    for (int index = 0; index < operand_elements(op, op.m); index++) {
      Place place = operand_place(op, op.m, lane, index);
      a[place.k][place.line] = element(lanes[lane]->a, index, op.format) * lanes[lane]->scale_a;
    }
    for (int index = 0; index < operand_elements(op, op.n); index++) {
      Place place = operand_place(op, op.n, lane, index);
      b[place.k][place.line] = element(lanes[lane]->b, index, op.format) * lanes[lane]->scale_b;
    }
  }
  // One instruction's sum of int8 products is under 2^24, so a float holds it exactly.
  for (int row = 0; row < op.m; row++) {
    float sums[32] = {};
    for (int k = 0; k < op.k; k++)
      for (int column = 0; column < 32; column++) sums[column] += a[k][row] * b[k][column];
    __builtin_memcpy(product[row], sums, sizeof sums);
  }
  for (int lane = 0; lane < shape.wave_size; lane++) {
    for (int index = 0; index < op.m * op.n / shape.wave_size; index++) {
      auto [row, column] = result_cell(op, lane, index);
      if (op.format == Format::i8) static_cast<unsigned*>(lanes[lane]->d)[index] += int(product[row][column]);
      else static_cast<float*>(lanes[lane]->d)[index] += product[row][column];
    }
  }
  counters.matrix_instructions++;
}

struct MatrixLoad {
  int count;
  bool transposed;
  const char* row;
  unsigned* registers;
};

// ldmatrix: lanes 8i to 8i+7 name the rows of matrix i, and each lane gets two adjacent 16-bit elements of each.
void run_load(void** requests) {
  auto lanes = reinterpret_cast<MatrixLoad**>(requests);
  const char* rows[32];
  for (int lane = 0; lane < 32; lane++) rows[lane] = lanes[lane]->row;
  access_rows(rows, 8 * lanes[0]->count);
  for (int lane = 0; lane < 32; lane++) {
    for (int matrix = 0; matrix < lanes[0]->count; matrix++) {
      unsigned short pair[2];
      for (int half = 0; half < 2; half++) {
        int major = lane / 4, minor = lane % 4 * 2 + half;
        auto [row, column] = lanes[0]->transposed ? Cell{minor, major} : Cell{major, minor};
        __builtin_memcpy(pair + half, rows[8 * matrix + row] + 2 * column, 2);
      }
      lanes[lane]->registers[matrix] = pair[0] | unsigned(pair[1]) << 16;
    }
  }
}

struct TransposingRead {
  const char* address;
  unsigned short* registers;
};

// ds_read_b64_tr_b16, with the lanes of LaneGroupTransposeTraits in Composable Kernel: of each 16, lanes 4j to 4j+3
// name the quarters of row j of a 4 x 16 matrix, and lane i gets column i.
void run_transposing_read(void** requests) {
  auto lanes = reinterpret_cast<TransposingRead**>(requests);
  for (int lane = 0; lane < 64; lane++)
    for (int row = 0, column = lane % 16; row < 4; row++)
      __builtin_memcpy(lanes[lane]->registers + row,
                       lanes[lane - column + 4 * row + column / 4]->address + column % 4 * 2, 2);
}

}  // namespace

float element(const void* registers, int index, Format format) {
  auto bytes = static_cast<const unsigned char*>(registers);
  switch (format) {
    case Format::f32: return static_cast<const float*>(registers)[index];
    case Format::tf32: return __builtin_bit_cast(float, static_cast<const unsigned*>(registers)[index] & 0xffffe000);
    case Format::f16: return static_cast<const _Float16*>(registers)[index];
    case Format::bf16: return __builtin_bit_cast(float, unsigned(bytes[2 * index] | bytes[2 * index + 1] << 8) << 16);
    case Format::i8: return static_cast<signed char>(bytes[index]);
    case Format::e2m1: return e2m1(bytes[index / 2] >> index % 2 * 4);
    default: return e4m3(bytes[index], format == Format::e4m3_fnuz);
  }
}

void multiply(const Instruction& instruction, const void* a, const void* b, void* d, float scale_a, float scale_b) {
  Operands operands{&instruction, a, b, d, scale_a, scale_b};
  meet(run_multiply, &operands, true);
}

void load_matrices(int count, bool transposed, const void* row, unsigned* registers) {
  MatrixLoad load{count, transposed, static_cast<const char*>(row), registers};
  meet(run_load, &load, true);
}

// The CDNA4 manual demands the whole wave, and aligned addresses.
void read_transposed(const void* address, void* registers) {
  if (size(address) % 8) fault("misaligned: a transposing read at %p", address);
  access(address, 8, false, __builtin_return_address(0));
  TransposingRead read{static_cast<const char*>(address), static_cast<unsigned short*>(registers)};
  meet(run_transposing_read, &read, true);
}

}  // namespace sim

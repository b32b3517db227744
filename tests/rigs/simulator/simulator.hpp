// What a simulated kernel may ask of the simulator. Header-free, so that the compiler from pip is enough.
#pragma once

namespace sim {

using size = __SIZE_TYPE__;

// Which lanes shared memory serves in one cycle differs between these.
enum class Banks { cdna3, cdna4, rdna3, rdna4, nvidia };

// Each entry of a simulated module has one of these beside it, named SYMBOL_shape.
struct Shape {
  int threads, wave_size, shared_bytes, argument_bytes;
  Banks banks;
};

enum class Format { f32, tf32, f16, bf16, i8, e4m3, e4m3_fnuz, e2m1 };
constexpr int bytes_of(Format format) { return format <= Format::tf32 ? 4 : format <= Format::bf16 ? 2 : 1; }

enum class Lanes { mfma, wmma_rdna3, wmma_rdna4, mma_sync };

// D = A B + D, where A is m x k and B is k x n.
struct Instruction {
  Lanes lanes;
  Format format;
  int m, n, k;
};

// The instruction set's own byte shuffle: each digit of `selector` picks one of the eight bytes.
inline unsigned pick_bytes(unsigned low, unsigned high, unsigned selector, int digit_bits) {
  unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (selector >> digit_bits * i & 7) & 0xff) << 8 * i;
  return result;
}

// Convergent, or the host compiler might clone a call into the two arms of a branch.
#define SIM_WAVE __attribute__((convergent))

float element(const void* registers, int index, Format format);
int thread();
unsigned block(int axis);
[[noreturn]] void fault(const char* format, ...);

SIM_WAVE void barrier();
SIM_WAVE void wave_barrier();
SIM_WAVE int read_lane(int lane, int value);
SIM_WAVE int first_lane(int value);
SIM_WAVE bool any_lane(bool value);
// A lane's scales multiply all of its elements of A, and of B.
SIM_WAVE void multiply(const Instruction& instruction, const void* a, const void* b, void* d, float scale_a = 1,
                       float scale_b = 1);
SIM_WAVE void load_matrices(int count, bool transposed, const void* row, unsigned* registers);
SIM_WAVE void read_transposed(const void* address, void* registers);

// A copy into shared memory of `valid` bytes and then zeros. It lands as late as the program allows.
void copy_async(void* to, const void* from, int bytes, int valid);
void commit_copies();
void await_copies(int groups_left);

char* shared_base();

// A statement of inline PTX for Hopper. Its outputs come as their addresses.
SIM_WAVE void execute(const char* text, const unsigned long long* operands, int count);
template <class... Operands> __attribute__((always_inline)) inline void ptx(const char* text, Operands... operands) {
  const unsigned long long words[] = {(unsigned long long)operands..., 0};
  execute(text, words, sizeof...(operands));
}

}  // namespace sim

#define SIM_KERNEL(entry, threads, wave_size, shared_bytes, banks)                                 \
  extern "C" const sim::Shape tilepick_##entry##_shape = {threads, wave_size, shared_bytes,        \
                                                          sizeof(tile::entry##_arguments), banks}; \
  extern "C" void tilepick_##entry(const void* arguments, char* shared) {                          \
    const tile::entry##_arguments copy = *static_cast<const tile::entry##_arguments*>(arguments);  \
    tile::entry<tile::Traits>(copy, shared);                                                       \
  }

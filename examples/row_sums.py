"""A plain CUDA or HIP kernel as an operation. Tune it with: tilepick tune examples/row_sums.py"""

from tilepick.kernels.source import ceil_div, operation, read, written

SOURCE = """
__global__ void row_sums(float* sums, const float* x, int rows, int columns) {
  __shared__ float parts[ROWS][LANES];
  int row = blockIdx.x * ROWS + threadIdx.y;
  float sum = 0;
  for (int at = threadIdx.x; row < rows && at < columns; at += LANES) sum += x[(size_t)row * columns + at];
  parts[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x == 0 && row < rows) {
    for (int lane = 1; lane < LANES; ++lane) sum += parts[threadIdx.y][lane];
    sums[row] = sum;
  }
}
"""

row_sums = operation(
    "row_sums",
    SOURCE,
    sizes={"rows": 256, "columns": 4096},
    arguments=lambda rows, columns: {
        "sums": written("fp32", rows),
        "x": read("fp32", rows, columns),
        "rows": rows,
        "columns": columns,
    },
    parameters={"LANES": [8, 32, 128], "ROWS": [1, 4]},
    restrictions=[lambda LANES, ROWS: 32 <= LANES * ROWS <= 256],
    block=lambda LANES, ROWS: (LANES, ROWS),
    grid=lambda rows, ROWS: ceil_div(rows, ROWS),
    reference=lambda x: x.sum(axis=1),
)

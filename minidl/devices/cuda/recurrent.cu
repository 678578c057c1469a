// All the steps of a recurrent layer in one launch, forward or backward, with the weights held in registers.
//
// A cluster of BLOCKS blocks takes ROWS samples through the sequence. Each block owns UNITS hidden units: their rows of
// the weight for every gate, and a thread for each unit of each sample, which keeps that unit's states. A step is one
// product on the tensor cores, the cell's formulas, and one exchange through the blocks' shared memory:
//   forward, each block sends its part of the hidden state to all the others;
//   backward, each multiplies its own gates' gradients by its weights, and sends every block its share of the result.
// A block waits only for the bytes that it is sent, so no step needs a barrier across the cluster.

#include "intrinsics.cuh"
#include "memory.cuh"

$constants

#include "primitives.cuh"

$element

constexpr int UNITS = 32, ROWS = 8, WARPS = ROWS, THREADS = UNITS * ROWS;  // A warp has one sample.

__device__ inline void cell(const f32* x, const f32* product, const f32* old, bool running, f32* result) {
  $cell
}

// `d` holds the new states' gradients. The results are those of `x`, of `product` and of the old states.
__device__ inline void cell_gradient(
    const f32* x, const f32* product, const f32* old, bool running, const f32* d, f32* result) {
  $cell_gradient
}

__device__ inline u32 in_shared(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

__device__ inline u32 in_block(const void* pointer, int block) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(in_shared(pointer)), "r"(block));
  return address;
}

__device__ inline void cluster_barrier() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

// Counts the bytes that arrive for even and for odd steps. No block can be two steps ahead of another.
struct Mailbox {
  u64 barriers[2];

  __device__ void open() {
    if (threadIdx.x == 0) {
      EACH(n, 2) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(in_shared(barriers + n)) : "memory");
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncthreads();
    cluster_barrier();
  }

  // Writes 16 bytes to where `place` lies in another block.
  __device__ void send(int step, int block, const void* place, u32 a, u32 b, u32 c, u32 d) const {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
                 ::"r"(in_block(place, block)), "r"(a), "r"(b), "r"(c), "r"(d), "r"(in_block(barriers + step % 2, block))
                 : "memory");
  }

  __device__ void receive(int step, u32 bytes) {
    const u32 barrier = in_shared(barriers + step % 2);
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
    }
    for (u32 arrived = 0; !arrived;) {
      asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                   : "=r"(arrived) : "r"(barrier), "r"(step / 2 % 2) : "memory");
    }
    __syncwarp();
  }
};

// 16 rows of a matrix by 32 terms of its sums. Lane (group, part) of a warp holds the terms 8 × part to 8 × part + 7 of
// the rows `group` and `group + 8`, so that the other operand's terms are 16 neighbouring bytes.
struct Tile {
  u32 words[2][4];

  // `at(half, term)` is an element of the lane's first or second row.
  template <class At> __device__ void load(At at) {
    const int first = threadIdx.x % 4 * 8;
    EACH(half, 2) EACH(n, 4) words[half][n] = at(half, first + 2 * n) | at(half, first + 2 * n + 1) << 16;
  }

  // Adds the products with ROWS columns. A lane's sums are for its two rows, each with columns 2 × part and the next.
  __device__ void multiply(uint4 terms, f32 (&even)[4], f32 (&odd)[4]) const {
    multiply_fragments<same<T, bf16>>(even, {words[0][0], words[1][0], words[0][1], words[1][1]}, terms.x, terms.y);
    multiply_fragments<same<T, bf16>>(odd, {words[0][2], words[1][2], words[0][3], words[1][3]}, terms.z, terms.w);
  }
};

__device__ inline u32 weight_bits(const T* weight, int gate, int unit, int input) {
  return unit < WIDTH && input < WIDTH ? ((const u16*)weight)[(gate * WIDTH + unit) * WIDTH + input] : 0;
}

// The sample and the hidden unit of this thread, and where they lie in the tensors.
struct Place {
  int steps, batch, block, row, unit;
  bool is_live;

  __device__ Place(int steps, int batch) : steps(steps), batch(batch), block(blockIdx.x % BLOCKS) {
    row = blockIdx.x / BLOCKS * ROWS + threadIdx.x / UNITS, unit = block * UNITS + threadIdx.x % UNITS;
    is_live = row < batch && unit < WIDTH;
  }

  __device__ int sample(int step) const { return (REVERSE ? steps - 1 - step : step) * batch + row; }
  __device__ int state() const { return row * WIDTH + unit; }
  __device__ int state(int step) const { return sample(step) * WIDTH + unit; }
  __device__ int gate(int step, int n) const { return (sample(step) * GATES + n) * WIDTH + unit; }
};

// What a step reads of the inputs. It is loaded a step ahead.
struct Inputs {
  Pack<T, 1> x[GATES];
  Pack<bool, 1> running;

  __device__ void load(const T* projected, const bool* mask, const Place& at, int step, bool valid) {
    EACH(n, GATES) x[n].load_if(valid, projected + at.gate(step, n));
    if (MASKED) running.load_if(valid, mask + at.sample(step));
  }
};

struct Forward {
  const T *projected, *weight;
  const Bias* bias;
  const bool* running;
  const f32* first[STATES];
  T* y;
  f32* last[STATES];
  T* products;
  f32* old[STATES];
  int steps, batch;
};

extern "C" __global__ void __cluster_dims__(BLOCKS, 1, 1) __launch_bounds__(THREADS)
forward(const __grid_constant__ Forward job) {
  // The paddings keep a warp's accesses in different banks.
  __shared__ alignas(16) T hidden[2][ROWS][(BLOCKS | 1) * UNITS];
  __shared__ f32 products[GATES][ROWS][UNITS + 4];
  __shared__ Mailbox mailbox;
  const Place at(job.steps, job.batch);
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, group = lane / 4, part = lane % 4;
  const int own_gate = warp / 2, own_unit = warp % 2 * 16 + group;  // The rows of the weight that it multiplies.

  Tile weights[BLOCKS];
  if (own_gate < GATES) EACH(n, BLOCKS) weights[n].load([&](int half, int term) {
    return weight_bits(job.weight, own_gate, at.block * UNITS + own_unit + 8 * half, n * UNITS + term);
  });
  f32 states[STATES], bias[GATES];
  EACH(n, STATES) states[n] = load_one(job.first[n] + at.state(), at.is_live);
  EACH(n, GATES) bias[n] = load_one(job.bias + n * WIDTH + at.unit, BIASED && at.is_live);
  Inputs next;
  next.load(job.projected, job.running, at, 0, at.is_live);
  mailbox.open();

  for (int step = 0; step < job.steps; ++step) {
    const f32 own = at.is_live ? states[0] : 0;
    const u32 pair = two_halves<T>(own, __shfl_down_sync(~0u, own, 1));
    u32 eight[4];
    EACH(n, 4) eight[n] = shuffle(pair, 8 * part + 2 * n);
    EACH(n, (BLOCKS + 7) / 8) if (8 * n + group < BLOCKS) {
      const T* place = &hidden[step % 2][warp][at.block * UNITS + 8 * part];
      mailbox.send(step, 8 * n + group, place, eight[0], eight[1], eight[2], eight[3]);
    }
    const Inputs now = next;
    next.load(job.projected, job.running, at, step + 1, at.is_live && step + 1 < job.steps);
    if (at.is_live) EACH(n, STATES) job.old[n][at.state(step)] = states[n];
    mailbox.receive(step, BLOCKS * THREADS * sizeof(T));

    if (own_gate < GATES) {
      f32 sums[4][4] = {};  // Four chains of sums hide the instruction's latency.
      EACH(n, BLOCKS) {
        const uint4 terms = *(const uint4*)&hidden[step % 2][group][n * UNITS + 8 * part];
        weights[n].multiply(terms, sums[n % 2], sums[n % 2 + 2]);
      }
      EACH(n, 4) {
        products[own_gate][2 * part + n % 2][own_unit + n / 2 * 8] = sums[0][n] + sums[1][n] + (sums[2][n] + sums[3][n]);
      }
    }
    __syncthreads();

    f32 x[GATES], product[GATES], updated[STATES];
    EACH(n, GATES) x[n] = now.x[n][0], product[n] = op::rounded<T>(products[n][warp][lane] + bias[n]);
    cell(x, product, states, !MASKED || now.running[0], updated);
    EACH(n, STATES) states[n] = updated[n];
    if (at.is_live) {
      store_one(job.y + at.state(step), states[0]);
      EACH(n, GATES) store_one(job.products + at.gate(step, n), product[n]);
    }
  }
  if (at.is_live) EACH(n, STATES) job.last[n][at.state()] = states[n];
  cluster_barrier();
}

// A null pointer stands for a gradient of zeros, or for one that is not wanted.
struct Backward {
  const T *projected, *weight;
  const bool* running;
  const T* products;
  const f32* old[STATES];
  const T* d_y;
  const f32* d_last[STATES];
  T *d_projected, *d_products, *hidden;  // The last two are the factors of the weight's gradient.
  f32* d_first[STATES];
  int steps, batch;
};

struct Kept : Inputs {
  Pack<T, 1> product[GATES], d_y;
  Pack<f32, 1> old[STATES];

  __device__ void load(const Backward& job, const Place& at, int step, bool valid) {
    Inputs::load(job.projected, job.running, at, step, valid);
    EACH(n, GATES) product[n].load_if(valid, job.products + at.gate(step, n));
    EACH(n, STATES) old[n].load_if(valid, job.old[n] + at.state(step));
    d_y.load_if(valid && job.d_y, job.d_y + at.state(step));
  }
};

extern "C" __global__ void __cluster_dims__(BLOCKS, 1, 1) __launch_bounds__(THREADS)
backward(const __grid_constant__ Backward job) {
  constexpr int SHARES = (BLOCKS + WARPS - 1) / WARPS;  // A warp computes the shares of so many blocks.
  __shared__ alignas(16) T gates[2][ROWS][(GATES | 1) * UNITS];
  __shared__ alignas(16) f32 shares[2][BLOCKS][ROWS][UNITS];
  __shared__ Mailbox mailbox;
  const Place at(job.steps, job.batch);
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, group = lane / 4, part = lane % 4;

  // The transposed weight. A lane's four rows in two tiles are neighbouring units, so that their sums are one message.
  Tile weights[SHARES][2][GATES];
  EACH(share, SHARES) EACH(tile, 2) EACH(n, GATES) weights[share][tile][n].load([&](int half, int term) {
    const int input = (share * WARPS + warp) * UNITS + 4 * group + 2 * tile + half;
    return weight_bits(job.weight, n, at.block * UNITS + term, input);
  });
  f32 d[STATES];
  EACH(n, STATES) d[n] = load_one(job.d_last[n] + at.state(), at.is_live && job.d_last[n]);
  Kept next;
  next.load(job, at, job.steps - 1, at.is_live);
  mailbox.open();

  for (int turn = 0; turn < job.steps; ++turn) {
    const int step = job.steps - 1 - turn;
    f32 x[GATES], product[GATES], old[STATES], found[2 * GATES + STATES];
    EACH(n, GATES) x[n] = next.x[n][0], product[n] = next.product[n][0];
    EACH(n, STATES) old[n] = next.old[n][0];
    const bool running = !MASKED || next.running[0];
    d[0] += next.d_y[0];
    next.load(job, at, step - 1, at.is_live && step > 0);
    if (turn) {
      mailbox.receive(turn - 1, BLOCKS * THREADS * sizeof(f32));
      EACH(n, BLOCKS) d[0] += shares[(turn - 1) % 2][n][warp][lane];
    }
    cell_gradient(x, product, old, running, d, found);
    EACH(n, STATES) d[n] = found[2 * GATES + n];
    EACH(n, GATES) store_one(&gates[turn % 2][warp][n * UNITS + lane], at.is_live ? found[GATES + n] : 0);
    __syncthreads();

    uint4 terms[GATES];
    EACH(n, GATES) terms[n] = *(const uint4*)&gates[turn % 2][group][n * UNITS + 8 * part];
    EACH(share, SHARES) if (share * WARPS + warp < BLOCKS) {
      f32 even[2][4] = {}, odd[2][4] = {};
      EACH(n, GATES) EACH(tile, 2) weights[share][tile][n].multiply(terms[n], even[tile], odd[tile]);
      EACH(row, 2) {
        u32 sums[4];
        EACH(n, 4) sums[n] = reinterpret<u32>(even[n / 2][n % 2 * 2 + row] + odd[n / 2][n % 2 * 2 + row]);
        const f32* place = &shares[turn % 2][at.block][2 * part + row][4 * group];
        mailbox.send(turn, share * WARPS + warp, place, sums[0], sums[1], sums[2], sums[3]);
      }
    }
    if (at.is_live) {
      if (job.d_projected) EACH(n, GATES) store_one(job.d_projected + at.gate(step, n), found[n]);
      if (job.d_products) EACH(n, GATES) store_one(job.d_products + at.gate(step, n), found[GATES + n]);
      // A state that is not finite has either spoiled its gates' gradients already, or has none and must not count.
      const f32 rounded = op::rounded<T>(old[0]);
      if (job.hidden) store_one(job.hidden + at.state(step), rounded - rounded == 0 ? rounded : 0);
    }
  }
  mailbox.receive(job.steps - 1, BLOCKS * THREADS * sizeof(f32));
  EACH(n, BLOCKS) d[0] += shares[(job.steps - 1) % 2][n][warp][lane];
  if (at.is_live) EACH(n, STATES) if (job.d_first[n]) job.d_first[n][at.state()] = d[n];
  cluster_barrier();
}

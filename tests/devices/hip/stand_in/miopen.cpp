// MIOpen's immediate mode, for channels-last tensors.
#include <array>

#include "stand_in.h"

enum { BAD_PARAMETER = 3, NOT_IMPLEMENTED = 6 };
enum Direction { FORWARD, BACKWARD_DATA, BACKWARD_WEIGHTS };
enum { GEMM = 0, DIRECT = 1, WINOGRAD = 3, IMPLICIT_GEMM = 5 };

struct Handle { Stream* stream; };
struct Solution { float milliseconds; size_t workspace_bytes; uint64_t id; int kind; };

// With two spatial axes, the first of these three has size 1.
using Axes = std::array<int, 3>;
struct Convolution { int rank = 0, groups = 1, deterministic = 0; Axes padding = {}, stride = {1, 1, 1}, dilation = {1, 1, 1}; };
struct Tensor {
  Type type;
  int rank = 0, outer, channels;
  Axes size = {1, 1, 1};
  int64_t cells() const { return int64_t(size[0]) * size[1] * size[2]; }
  int64_t count() const { return outer * cells() * channels; }
};

struct Problem {
  Direction direction;
  Tensor x, w, y;
  Convolution convolution;
  const Tensor& result() const { return direction == FORWARD ? y : direction == BACKWARD_DATA ? x : w; }
};

// What the tests set and read.
extern "C" {
int wrong_solution, failing_solution, declines, last_solution;
int live_miopen_objects() { return live<Handle>.size() + live<Tensor>.size() + live<Convolution>.size(); }
}

API miopenGetVersion(size_t* major, size_t* minor, size_t* patch) { return *major = 3, *minor = 3, *patch = 0; }
API miopenDestroy(Handle* handle) { return destroy(handle, BAD_PARAMETER); }
API miopenCreateTensorDescriptor(Tensor** tensor) { return create(tensor, {}); }
API miopenDestroyTensorDescriptor(Tensor* tensor) { return destroy(tensor, BAD_PARAMETER); }
API miopenCreateConvolutionDescriptor(Convolution** convolution) { return create(convolution, {}); }
API miopenDestroyConvolutionDescriptor(Convolution* convolution) { return destroy(convolution, BAD_PARAMETER); }
API miopenSetConvolutionGroupCount(Convolution* convolution, int groups) { return convolution->groups = groups, 0; }

API miopenCreateWithStream(Handle** handle, Stream* stream) {
  REQUIRE(is_live(stream) && stream->gpu == current_gpu, BAD_PARAMETER);
  return create(handle, {stream});
}

// Sizes and strides come in the order batch, channels, and then the spatial axes, whatever the layout.
API miopenSetTensorDescriptor(Tensor* tensor, int type, int axes, const int* sizes, const int* strides) {
  REQUIRE((type == 0 || type == 1 || type == 5) && (axes == 4 || axes == 5) && strides[1] == 1, BAD_PARAMETER);
  *tensor = {type == 0 ? Type::f16 : type == 1 ? Type::f32 : Type::bf16, axes - 2, sizes[0], sizes[1]};
  int64_t packed = sizes[1];
  for (int axis = axes - 1; axis >= 2; packed *= sizes[axis--]) {
    REQUIRE(strides[axis] == packed, BAD_PARAMETER);
    tensor->size[axis + 3 - axes] = sizes[axis];
  }
  REQUIRE(strides[0] == packed && tensor->count() > 0, BAD_PARAMETER);
  return 0;
}

// As in MIOpen, this resets the groups and the attributes.
API miopenInitConvolutionNdDescriptor(Convolution* made, int rank, const int* padding, const int* stride, const int* dilation, int mode) {
  REQUIRE((rank == 2 || rank == 3) && mode == 0, BAD_PARAMETER);
  *made = {rank};
  for (int n = 0, axis = 3 - rank; n < rank; ++n, ++axis) {
    REQUIRE(padding[n] >= 0 && stride[n] > 0 && dilation[n] > 0, BAD_PARAMETER);
    made->padding[axis] = padding[n], made->stride[axis] = stride[n], made->dilation[axis] = dilation[n];
  }
  return 0;
}

API miopenSetConvolutionAttribute(Convolution* convolution, int attribute, int value) {
  REQUIRE(attribute == 1 && (value == 0 || value == 1), BAD_PARAMETER);
  return convolution->deterministic = value, 0;
}

static int describe(Problem& problem, Direction direction, Handle* handle, Tensor* x, Tensor* w, Tensor* y, Convolution* c) {
  REQUIRE(is_live(handle) && is_live(x) && is_live(w) && is_live(y) && is_live(c), BAD_PARAMETER);
  REQUIRE(handle->stream->gpu == current_gpu, BAD_PARAMETER);
  REQUIRE(x->type == w->type && x->type == y->type, BAD_PARAMETER);
  REQUIRE(c->rank && x->rank == c->rank && w->rank == c->rank && y->rank == c->rank, BAD_PARAMETER);
  REQUIRE(x->outer == y->outer && y->channels == w->outer, BAD_PARAMETER);
  REQUIRE(x->channels == w->channels * c->groups && w->outer % c->groups == 0, BAD_PARAMETER);
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t spare = x->size[axis] + 2 * int64_t(c->padding[axis]) - c->dilation[axis] * int64_t(w->size[axis] - 1) - 1;
    REQUIRE(spare >= 0 && y->size[axis] == spare / c->stride[axis] + 1, BAD_PARAMETER);
  }
  return problem = {direction, *x, *w, *y, *c}, 0;
}

// Winograd's must never run. The next is not deterministic, and the one after it takes workspace for each sample.
static std::vector<Solution> solutions(const Problem& problem) {
  std::vector<Solution> found = {{1, 0, 37, WINOGRAD}};
  if (!problem.convolution.deterministic) found.push_back({2, size_t(problem.result().count()) * 4, 107, IMPLICIT_GEMM});
  found.push_back({3, size_t(problem.y.outer * problem.y.cells()) * 512, 91, GEMM});
  found.push_back({4, 0, 85u + problem.direction, DIRECT});
  return found;
}

static int workspace_of(const Problem& problem, uint64_t id, size_t* bytes) {
  for (const Solution& solution : solutions(problem))
    if (solution.id == id && solution.kind != WINOGRAD) return *bytes = solution.workspace_bytes, 0;
  return *bytes = 0, id == 37 ? 0 : BAD_PARAMETER;
}

static void convolve(const Problem& problem, void* xs, void* ws, void* ys, double factor) {
  const auto& [direction, x, w, y, c] = problem;
  std::vector<double> sums(problem.result().count());
  for (int64_t cell = 0; cell < y.outer * y.cells(); ++cell)
    for (int64_t tap = 0; tap < w.cells(); ++tap) {
      int64_t pixel = cell / y.cells(), cells = y.cells(), taps = w.cells();
      bool inside = true;
      for (int axis = 0; axis < 3; ++axis) {
        cells /= y.size[axis], taps /= w.size[axis];
        const int64_t at = cell / cells % y.size[axis] * c.stride[axis] + tap / taps % w.size[axis] * c.dilation[axis] - c.padding[axis];
        inside &= 0 <= at && at < x.size[axis], pixel = pixel * x.size[axis] + at;
      }
      for (int output = 0; inside && output < w.outer; ++output)
        for (int channel = 0; channel < w.channels; ++channel) {
          const int64_t in_x = pixel * x.channels + output / (w.outer / c.groups) * w.channels + channel;
          const int64_t in_w = (output * w.cells() + tap) * w.channels + channel, in_y = cell * y.channels + output;
          if (direction == FORWARD) sums[in_y] += get(x.type, xs, in_x) * get(x.type, ws, in_w);
          else if (direction == BACKWARD_DATA) sums[in_x] += get(x.type, ys, in_y) * get(x.type, ws, in_w);
          else sums[in_w] += get(x.type, xs, in_x) * get(x.type, ys, in_y);
        }
    }
  void* result = direction == FORWARD ? ys : direction == BACKWARD_DATA ? xs : ws;
  for (size_t at = 0; at < sums.size(); ++at) put(x.type, result, at, sums[at] * factor);
}

static int list(const Problem& problem, size_t most, size_t* count, Solution* listed) {
  const std::vector<Solution> found = solutions(problem);
  *count = std::min(most, found.size());
  for (size_t n = 0; listed && n < *count; ++n) listed[n] = found[n], listed[n].workspace_bytes = 0;  // as if from a stale database
  return declines ? NOT_IMPLEMENTED : 0;
}

static int run(const Problem& problem, Stream* stream, void* x, void* w, void* y, void* workspace, size_t given, uint64_t id) {
  size_t needed, element = size_of(problem.x.type);
  REQUIRE(id != 37 && !workspace_of(problem, id, &needed), BAD_PARAMETER);
  REQUIRE(given >= needed && !workspace == !given && (!given || is_on_gpu(workspace, given, stream->gpu)), BAD_PARAMETER);
  REQUIRE(is_on_gpu(x, problem.x.count() * element, stream->gpu), BAD_PARAMETER);
  REQUIRE(is_on_gpu(w, problem.w.count() * element, stream->gpu), BAD_PARAMETER);
  REQUIRE(is_on_gpu(y, problem.y.count() * element, stream->gpu), BAD_PARAMETER);
  if (int(id) == failing_solution) return 7;
  const auto work = [=, factor = int(id) == wrong_solution ? 1.1 : 1] {
    if (needed) memset(workspace, 0xff, needed);
    convolve(problem, x, w, y, factor);
    last_solution = id;
  };
  return submit(stream, work, true), 0;
}

// `a` and `b` are the names of a direction's operands, and `r` that of its result, among x, w and y.
#define DESCRIBED(direction) \
  TAKE_TURN;                 \
  Problem problem;           \
  if (const int status = describe(problem, direction, handle, x, w, y, c)) return status

#define CALLS(Name, direction, a, b, r)                                                                                       \
  API miopenConvolution##Name##GetSolutionCount(Handle* handle, Tensor* a, Tensor* b, Convolution* c, Tensor* r, size_t* count) { \
    DESCRIBED(direction);                                                                                                     \
    return list(problem, 100, count, nullptr);                                                                                \
  }                                                                                                                           \
  API miopenConvolution##Name##GetSolution(Handle* handle, Tensor* a, Tensor* b, Convolution* c, Tensor* r, size_t most,      \
                                           size_t* count, Solution* listed) {                                                 \
    DESCRIBED(direction);                                                                                                     \
    return list(problem, most, count, listed);                                                                                \
  }                                                                                                                           \
  API miopenConvolution##Name##GetSolutionWorkspaceSize(Handle* handle, Tensor* a, Tensor* b, Convolution* c, Tensor* r,      \
                                                        uint64_t id, size_t* bytes) {                                         \
    DESCRIBED(direction);                                                                                                     \
    return workspace_of(problem, id, bytes);                                                                                  \
  }                                                                                                                           \
  API miopenConvolution##Name##CompileSolution(Handle* handle, Tensor* a, Tensor* b, Convolution* c, Tensor* r, uint64_t id) { \
    DESCRIBED(direction);                                                                                                     \
    size_t bytes;                                                                                                             \
    return workspace_of(problem, id, &bytes);                                                                                 \
  }                                                                                                                           \
  API miopenConvolution##Name##Immediate(Handle* handle, Tensor* a, void* a##_data, Tensor* b, void* b##_data, Convolution* c, \
                                         Tensor* r, void* r##_data, void* workspace, size_t bytes, uint64_t id) {             \
    DESCRIBED(direction);                                                                                                     \
    return run(problem, handle->stream, x_data, w_data, y_data, workspace, bytes, id);                                        \
  }

CALLS(Forward, FORWARD, w, x, y)
CALLS(BackwardData, BACKWARD_DATA, y, w, x)
CALLS(BackwardWeights, BACKWARD_WEIGHTS, y, x, w)

// rocBLAS's product of stacks of matrices, which lie by columns.
#include "stand_in.h"

enum { INVALID_HANDLE = 1, NOT_IMPLEMENTED = 2, INVALID_POINTER = 3, INVALID_SIZE = 4, QUERY_MISMATCH = 8 };
enum { SIZE_INCREASED = 9, SIZE_UNCHANGED = 10, INVALID_VALUE = 11, PLAIN = 111, TRANSPOSED = 112 };

struct Blas {
  Stream* stream = nullptr;
  void* workspace = nullptr;
  size_t workspace_bytes = 0, wanted_bytes = 0;
  bool atomics = true, querying = false;
};

struct Matrices {
  void* data;
  Type type;
  int64_t leading, stride;
  bool transposed;
  int64_t at(int64_t matrix, int64_t row, int64_t column) const {
    return matrix * stride + (transposed ? column + row * leading : row + column * leading);
  }
  bool fit(int count, int rows, int columns, int gpu) const {
    return is_on_gpu(data, (at(count - 1, rows - 1, columns - 1) + 1) * size_of(type), gpu);
  }
};

static Type type_of(int code) { return code == 150 ? Type::f16 : code == 168 ? Type::bf16 : code == 151 ? Type::f32 : Type::f64; }

API live_rocblas_handles() { return live<Blas>.size(); }
API rocblas_get_version_string(char* text, size_t room) { return snprintf(text, room, "4.3.0"), 0; }
API rocblas_create_handle(Blas** handle) { return create(handle, {}); }
API rocblas_destroy_handle(Blas* handle) { return destroy(handle, INVALID_HANDLE); }
API rocblas_set_stream(Blas* handle, Stream* stream) { return handle->stream = stream, 0; }
API rocblas_set_atomics_mode(Blas* handle, int mode) { return handle->atomics = mode, 0; }
API rocblas_set_workspace(Blas* handle, void* address, size_t bytes) { return handle->workspace = address, handle->workspace_bytes = bytes, 0; }

API rocblas_start_device_memory_size_query(Blas* handle) {
  REQUIRE(!handle->querying, QUERY_MISMATCH);
  return handle->querying = true, handle->wanted_bytes = 0;
}

API rocblas_stop_device_memory_size_query(Blas* handle, size_t* bytes) {
  REQUIRE(handle->querying, QUERY_MISMATCH);
  return handle->querying = false, *bytes = handle->wanted_bytes, 0;
}

API rocblas_gemm_strided_batched_ex(Blas* handle, int a_form, int b_form, int m, int n, int k, const void* alpha,
                                    void* a_data, int a_type, int lda, int64_t a_stride,
                                    void* b_data, int b_type, int ldb, int64_t b_stride, const void* beta,
                                    void* c_data, int c_type, int ldc, int64_t c_stride,
                                    void* d_data, int d_type, int ldd, int64_t d_stride,
                                    int count, int compute_type, int algorithm, int32_t solution, uint32_t flags) {
  TAKE_TURN;
  REQUIRE(is_live(handle) && is_live(handle->stream) && handle->stream->gpu == current_gpu, INVALID_HANDLE);
  REQUIRE((a_form == PLAIN || a_form == TRANSPOSED) && (b_form == PLAIN || b_form == TRANSPOSED), INVALID_VALUE);
  REQUIRE(!algorithm && !solution && !flags && !handle->atomics, INVALID_VALUE);
  REQUIRE(m > 0 && n > 0 && k > 0 && count > 0 && count < 1 << 16, INVALID_SIZE);
  REQUIRE(lda >= (a_form == PLAIN ? m : k) && ldb >= (b_form == PLAIN ? k : n) && ldd >= m, INVALID_SIZE);
  REQUIRE(c_data == d_data && c_type == d_type && ldc == ldd && c_stride == d_stride, INVALID_SIZE);
  REQUIRE(a_type == b_type && compute_type == (a_type == 152 ? 152 : 151), NOT_IMPLEMENTED);
  REQUIRE(d_type == a_type || d_type == compute_type, NOT_IMPLEMENTED);
  const Matrices a = {a_data, type_of(a_type), lda, a_stride, a_form == TRANSPOSED};
  const Matrices b = {b_data, type_of(b_type), ldb, b_stride, b_form == TRANSPOSED}, d = {d_data, type_of(d_type), ldd, d_stride};
  if (handle->querying) {  // Few, long sums of 16-bit floats would be split.
    handle->wanted_bytes = size_of(a.type) == 2 && k >= 256 && size_t(m) * n < 1 << 16 ? size_t(m) * n * 256 : 0;
    return handle->wanted_bytes ? SIZE_INCREASED : SIZE_UNCHANGED;
  }
  const int gpu = handle->stream->gpu;
  REQUIRE(a.fit(count, m, k, gpu) && b.fit(count, k, n, gpu) && d.fit(count, m, n, gpu), INVALID_POINTER);
  // Without workspace, the real library would allocate some.
  REQUIRE(handle->workspace_bytes && is_on_gpu(handle->workspace, handle->workspace_bytes, gpu), INVALID_POINTER);
  const double scale = get(type_of(compute_type), alpha, 0), kept = get(type_of(compute_type), beta, 0);
  const auto work = [=, state = *handle] {
    memset(state.workspace, 0xff, state.workspace_bytes / 256 * 256);
    for (int matrix = 0; matrix < count; ++matrix)
      for (int row = 0; row < m; ++row)
        for (int column = 0; column < n; ++column) {
          double sum = 0;
          for (int i = 0; i < k; ++i) sum += get(a.type, a.data, a.at(matrix, row, i)) * get(b.type, b.data, b.at(matrix, i, column));
          const int64_t at = d.at(matrix, row, column);
          put(d.type, d.data, at, scale * sum + (kept ? kept * get(d.type, d.data, at) : 0));
        }
  };
  return submit(handle->stream, work, true), 0;
}

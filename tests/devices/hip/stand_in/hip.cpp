// The HIP runtime. A module is a kernel that the emulator has built for the host: see ../conftest.py.
#include <dlfcn.h>

#include <chrono>
#include <cstdlib>
#include <map>
#include <string>

#include "stand_in.h"

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONFIGURATION = 9, INVALID_HANDLE = 400, NOT_FOUND = 500 };
enum { NOT_READY = 600, UNSUPPORTED_IN_CAPTURE = 900 };

// The first two are small, so that small tensors take several tiles. The others are of real sizes, and only plan.
// No two have one architecture, or they would share their cached modules.
const struct { const char* architecture; int units, width; } GPUS[] = {
    {"gfx908:sramecc+:xnack-", 3, 64}, {"gfx1101", 3, 32},
    {"gfx90a:sramecc+:xnack-", 104, 64}, {"gfx942:sramecc+:xnack-", 304, 64}, {"gfx1100", 48, 32}};
constexpr size_t MEMORY_BYTES = size_t(1) << 33;
constexpr int PINNED = -1;

struct Allocation { size_t bytes; int gpu; };
struct Event { bool timed; double milliseconds = -1; };
struct Function {
  void (*run)(unsigned, unsigned, unsigned, bool, char*, const void*);
  int argument_bytes, gpu;
  bool barriers;
};
struct Module { void* library; bool barriers; int gpu; std::map<std::string, Function> functions; };
struct Graph { std::vector<Work> nodes; };

std::recursive_mutex turn;
thread_local int current_gpu;
static std::vector<Work> waiting;
static std::map<const char*, Allocation> allocations;
static size_t allocated_bytes;

void submit(Stream* stream, Work work, bool arithmetic) {
  if (!arithmetic || stream->gpu < 2) (stream->captured ? *stream->captured : waiting).push_back(work);
}

bool is_on_gpu(const void* start, size_t bytes, int gpu) {
  auto found = allocations.upper_bound((const char*)start);
  if (found-- == allocations.begin()) return false;
  return found->second.gpu == gpu && (const char*)start + bytes <= found->first + found->second.bytes;
}

static void finish() {
  for (Work& work : waiting) work();
  waiting.clear();
}

#define ON(stream) \
  TAKE_TURN;       \
  REQUIRE(is_live(stream), INVALID_HANDLE)

API hiprtcVersion(int* major, int* minor) { return *major = 9, *minor = 0; }
API hipRuntimeGetVersion(int* version) { return *version = 60342134, 0; }
API hipGetLastError() { return 0; }
API hipGetDeviceCount(int* count) { return *count = std::size(GPUS), 0; }
API hipSetDevice(int gpu) { return current_gpu = gpu, 0; }
API hipMemGetInfo(size_t* free, size_t* total) { return *free = MEMORY_BYTES - allocated_bytes, *total = MEMORY_BYTES, 0; }

// The offsets are those of hipDeviceProp_tR0600. AMD's own bindings read them.
API hipGetDevicePropertiesR0600(char* properties, int gpu) {
  strcpy(properties, "Stand-in");
  *(size_t*)(properties + 288) = MEMORY_BYTES;
  *(int*)(properties + 308) = GPUS[gpu].width;
  *(int*)(properties + 388) = GPUS[gpu].units;
  strcpy(properties + 1160, GPUS[gpu].architecture);
  return 0;
}

static int allocate(void** address, size_t bytes, int gpu) {
  TAKE_TURN;
  if (bytes > MEMORY_BYTES - allocated_bytes || posix_memalign(address, 256, bytes)) return OUT_OF_MEMORY;
  if (gpu >= 2 && bytes < 1 << 20) memset(*address, 0, bytes);  // No kernel will clear a status word there.
  allocations[(const char*)*address] = {bytes, gpu};
  return allocated_bytes += bytes, 0;
}

static int release(void* address, bool pinned) {
  TAKE_TURN;
  for (const Stream* stream : live<Stream>) REQUIRE(!stream->captured, UNSUPPORTED_IN_CAPTURE);
  finish();
  const auto found = allocations.find((const char*)address);
  REQUIRE(found != allocations.end() && (found->second.gpu == PINNED) == pinned, INVALID_VALUE);
  allocated_bytes -= found->second.bytes;
  allocations.erase(found);
  return free(address), 0;
}

API hipMalloc(void** address, size_t bytes) { return allocate(address, bytes, current_gpu); }
API hipHostMalloc(void** address, size_t bytes, unsigned) { return allocate(address, bytes, PINNED); }
API hipFree(void* address) { return release(address, false); }
API hipHostFree(void* address) { return release(address, true); }

API hipMemsetAsync(void* to, int value, size_t bytes, Stream* stream) {
  ON(stream);
  REQUIRE(is_on_gpu(to, bytes, stream->gpu), INVALID_VALUE);
  return submit(stream, [=] { memset(to, value, bytes); }, false), 0;
}

API hipMemcpyDtoDAsync(void* to, const void* from, size_t bytes, Stream* stream) {
  ON(stream);
  REQUIRE(is_on_gpu(to, bytes, stream->gpu) && is_on_gpu(from, bytes, stream->gpu), INVALID_VALUE);
  return submit(stream, [=] { memcpy(to, from, bytes); }, false), 0;
}

API hipMemcpyHtoDAsync(void* to, const char* from, size_t bytes, Stream* stream) {
  ON(stream);
  REQUIRE(is_on_gpu(to, bytes, stream->gpu), INVALID_VALUE);
  if (is_on_gpu(from, bytes, PINNED)) return submit(stream, [=] { memcpy(to, from, bytes); }, false), 0;
  REQUIRE(!stream->captured, UNSUPPORTED_IN_CAPTURE);
  return submit(stream, [to, staged = std::string(from, bytes)] { memcpy(to, staged.data(), staged.size()); }, false), 0;
}

API hipMemcpyDtoHAsync(void* to, const void* from, size_t bytes, Stream* stream) {
  ON(stream);
  REQUIRE(is_on_gpu(from, bytes, stream->gpu), INVALID_VALUE);
  return submit(stream, [=] { memcpy(to, from, bytes); }, false), 0;
}

API hipStreamCreateWithFlags(Stream** stream, unsigned) { return create(stream, {current_gpu}); }

API hipStreamSynchronize(Stream* stream) {
  ON(stream);
  REQUIRE(!stream->captured, UNSUPPORTED_IN_CAPTURE);
  return finish(), 0;
}

API hipEventCreateWithFlags(Event** event, unsigned flags) { return create(event, {!(flags & 2)}); }
API hipEventDestroy(Event* event) { return destroy(event, INVALID_HANDLE); }

API hipEventRecord(Event* event, Stream* stream) {
  ON(stream);
  REQUIRE(is_live(event) && !stream->captured, INVALID_HANDLE);
  using namespace std::chrono;
  const auto note = [=] {
    if (is_live(event)) event->milliseconds = duration<double, std::milli>(steady_clock::now().time_since_epoch()).count();
  };
  return submit(stream, note, false), 0;
}

// All streams share one queue, so whatever was recorded earlier runs earlier.
API hipStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  ON(stream);
  REQUIRE(is_live(event), INVALID_HANDLE);
  return 0;
}

API hipEventElapsedTime(float* milliseconds, Event* first, Event* second) {
  REQUIRE(first->timed && second->timed, INVALID_HANDLE);
  REQUIRE(first->milliseconds >= 0 && second->milliseconds >= 0, NOT_READY);
  return *milliseconds = second->milliseconds - first->milliseconds, 0;
}

// An image is 1 if its kernel `nest` has barriers, or else 0, and then the path of its library, if it has one.
API hipModuleLoadData(Module** module, const char* image) {
  void* library = image[1] ? dlopen(image + 1, RTLD_NOW) : nullptr;
  REQUIRE(library || !image[1], INVALID_VALUE);
  return create(module, {library, image[0] == '1', current_gpu});
}

API hipModuleUnload(Module* module) {
  TAKE_TURN;
  return destroy(module, INVALID_HANDLE);
}

API hipModuleGetFunction(Function** made, Module* module, const char* name) {
  TAKE_TURN;
  REQUIRE(is_live(module), INVALID_HANDLE);
  Function& function = module->functions[name];
  function = {nullptr, 0, module->gpu, module->barriers || strcmp(name, "nest")};
  if (module->library) {
    function.run = (decltype(function.run))dlsym(module->library, (std::string("run_") + name).c_str());
    REQUIRE(function.run, NOT_FOUND);
    function.argument_bytes = *(int*)dlsym(module->library, (std::string("bytes_") + name).c_str());
  }
  return *made = &function, 0;
}

API hipModuleLaunchKernel(Function* function, unsigned width, unsigned height, unsigned depth, unsigned threads, unsigned rows,
                          unsigned layers, unsigned shared_bytes, Stream* stream, char** arguments, void** extra) {
  static char* const stacks = (char*)malloc(1024 << 17);
  ON(stream);
  REQUIRE(function->gpu == stream->gpu && stream->gpu == current_gpu, INVALID_HANDLE);
  REQUIRE(width && uint64_t(width) * threads < 1ull << 32 && height && height < 1 << 16 && depth == 1, INVALID_CONFIGURATION);
  REQUIRE(threads && threads <= 1024 && rows == 1 && layers == 1 && !shared_bytes, INVALID_CONFIGURATION);
  REQUIRE(arguments && !extra && function->argument_bytes <= 4096, INVALID_VALUE);
  const auto run = [=, kernel = *function, argument = std::vector<char>(*arguments, *arguments + function->argument_bytes)] {
    kernel.run(width, height, threads, kernel.barriers, stacks, argument.data());
  };
  return submit(stream, run, true), 0;
}

API hipStreamBeginCapture(Stream* stream, int mode) {
  ON(stream);
  REQUIRE(!stream->captured && mode == 2, INVALID_VALUE);  // In the stricter modes, another thread's call could spoil it.
  return stream->captured = new std::vector<Work>, 0;
}

API hipStreamEndCapture(Stream* stream, Graph** graph) {
  ON(stream);
  REQUIRE(stream->captured, INVALID_VALUE);
  create(graph, {*stream->captured});
  delete stream->captured;
  return stream->captured = nullptr, 0;
}

API hipGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long) { return create(executable, *graph); }
API hipGraphDestroy(Graph* graph) { return destroy(graph, INVALID_HANDLE); }
API hipGraphExecDestroy(Graph* graph) { return destroy(graph, INVALID_HANDLE); }

API hipGraphLaunch(Graph* graph, Stream* stream) {
  ON(stream);
  REQUIRE(is_live(graph), INVALID_HANDLE);
  const auto replay = [=] {
    if (!is_live(graph)) fputs("stand-in: a graph was destroyed before it had run\n", stderr), abort();
    for (Work& node : graph->nodes) node();
  };
  return submit(stream, replay, false), 0;
}

API live_graphs() { return live<Graph>.size(); }

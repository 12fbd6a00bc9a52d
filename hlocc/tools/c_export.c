/* A program that hlocc compiled. It needs C11, cuda.h (12.0 or later) and libcuda.

   Include this file in one of yours, or compile it apart and include it with HLOCC_DECLARATIONS_ONLY defined.
   For several programs in one binary, compile each with -DHLOCC_PREFIX=name: its names then start with name_. */

#include <cuda.h>
#include <stddef.h>
#include <stdint.h>

#ifndef HLOCC_COMMON
#define HLOCC_COMMON
#define HLOCC_JOIN_(prefix, name) prefix##_##name
#define HLOCC_JOIN(prefix, name) HLOCC_JOIN_(prefix, name)

/* Arrays are row-major. A pred, or an element narrower than a byte, takes one byte. */
typedef struct {
  const char *name;
  const char *shape; /* As HLO writes it: "f32[8,4]". */
  size_t bytes;
  int allocation; /* This and the offset are the program's own business. */
  size_t offset;
} hlocc_array;
#endif

#undef HLOCC
#ifdef HLOCC_PREFIX
#define HLOCC(name) HLOCC_JOIN(HLOCC_PREFIX, name)
#else
#define HLOCC(name) hlocc_##name
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef struct HLOCC(program) HLOCC(program);

/* Tuples are flattened depth first, and tokens left out. */
extern const hlocc_array HLOCC(parameters)[], HLOCC(results)[];
extern const int HLOCC(parameter_count), HLOCC(result_count);

/* Loads the kernels and allocates all memory, in the primary context of the GPU with this number. */
CUresult HLOCC(open)(HLOCC(program) **program, int gpu);

/* Copies the inputs from the host, runs, and copies the results back. `seed` is that of `rng`.
   A null pointer, in place of an array or of a whole list, leaves out that copy: an input then keeps what the device
   holds, which for a donated parameter is the result that took its place. */
CUresult HLOCC(run)(HLOCC(program) *program, const void *const *inputs, void *const *results, uint64_t seed);

/* Where one of the parameters or results is on the device. It stays there until the program is closed. */
CUdeviceptr HLOCC(address)(const HLOCC(program) *program, const hlocc_array *array);

void HLOCC(close)(HLOCC(program) *program);

/* What this thread's last failure was, and where. */
const char *HLOCC(error)(void);

#ifdef __cplusplus
}
#endif

#ifndef HLOCC_DECLARATIONS_ONLY

#include <stdio.h>
#include <stdlib.h>

typedef struct {
  size_t bytes;
  const char *data; /* Of a constant. */
} hl_allocation;

typedef struct {
  const char *name;
  int shared_bytes; /* The most that any launch asks for. */
} hl_kernel;

/* What a tensor map describes, innermost dimension first. */
typedef struct {
  CUtensorMapDataType type;
  CUtensorMapSwizzle swizzle;
  unsigned rank;
  cuuint64_t dims[5], byte_strides[5];
  cuuint32_t box[5];
} hl_view;

/* An address, or with a view, a tensor map of what is at that address. */
typedef struct {
  int allocation;
  size_t offset;
  int view; /* Or -1. */
} hl_argument;

typedef struct {
  const char *label;
  int kernel;
  unsigned grid[3], block[3], shared_bytes;
  int first_argument;
} hl_launch;

/* C has no empty arrays, so each table ends in a row that is not counted. */
/* TABLES */

struct HLOCC(program) {
  CUtensorMap maps[HL_VIEWS + 1];
  CUdevice device;
  CUcontext context;
  CUmodule module;
  CUfunction functions[HL_KERNELS + 1];
  CUdeviceptr memory[HL_ALLOCATIONS + 1], addresses[HL_ARGUMENTS + 1];
  void *arguments[HL_ARGUMENTS + 1]; /* Each points into `addresses` or `maps`. */
  uint64_t random_state[2];          /* The counter and the seed. */
  void *unaligned;                   /* What malloc gave. */
};

typedef HLOCC(program) hl_program;

static _Thread_local char hl_message[4096];

static CUresult hl_fail(CUresult status, const char *doing, const char *details) {
  const char *meaning = NULL;
  cuGetErrorString(status, &meaning);
  snprintf(hl_message, sizeof hl_message, "%.200s failed: %.200s%s%.3000s", doing, meaning ? meaning : "unknown error",
           *details ? "\n" : "", details);
  return status;
}

#define HL_TRY(doing, call)                                          \
  do {                                                               \
    CUresult status_ = (call);                                       \
    if (status_ != CUDA_SUCCESS) return hl_fail(status_, doing, ""); \
  } while (0)

#define HL_AT(allocation, offset) (p->memory[allocation] + (offset))

/* A kernel may start early only if the last work was a kernel too. It then waits for that one by itself. */
#define HL_LAUNCH(number)                                                               \
  HL_TRY(hl_launches[number].label, hl_start(p, &hl_launches[number], follows_kernel)); \
  follows_kernel = HL_DEPENDENT_LAUNCH

#define HL_MOVE(doing, call) \
  HL_TRY(doing, call);       \
  follows_kernel = 0

/* Reads a flag or a branch's number. The GPU is little-endian, as are the hosts that it works with. */
#define HL_READ(doing, address, bytes) \
  value = 0;                           \
  HL_MOVE(doing, cuMemcpyDtoH(&value, address, bytes))

static CUresult hl_start(hl_program *p, const hl_launch *launch, int is_dependent) {
  CUlaunchAttribute early_start = {
      .id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
      .value.programmaticStreamSerializationAllowed = 1,
  };
  CUlaunchConfig config = {
      .gridDimX = launch->grid[0],   .gridDimY = launch->grid[1],   .gridDimZ = launch->grid[2],
      .blockDimX = launch->block[0], .blockDimY = launch->block[1], .blockDimZ = launch->block[2],
      .sharedMemBytes = launch->shared_bytes, .attrs = &early_start, .numAttrs = is_dependent ? 1 : 0,
  };
  return cuLaunchKernelEx(&config, p->functions[launch->kernel], &p->arguments[launch->first_argument], NULL);
}

static CUresult hl_schedule(hl_program *p) {
  uint32_t value;
  int follows_kernel = 0;
  /* A short schedule may use none of these. */
  (void)p, (void)value, (void)follows_kernel, (void)hl_start, (void)hl_launches;
/* SCHEDULE */
  return CUDA_SUCCESS;
}

static CUresult hl_load(hl_program *p) {
  char log[2048] = "";
  CUjit_option options[] = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
  void *values[] = {log, (void *)sizeof log};
  CUmodule module;
  CUresult status = cuModuleLoadDataEx(&module, hl_ptx, 2, options, values);
  if (status != CUDA_SUCCESS) return hl_fail(status, "loading PTX for " HL_ARCH, log);
  p->module = module;
  for (int i = 0; i < HL_KERNELS; i++) {
    const hl_kernel *kernel = &hl_kernels[i];
    CUfunction_attribute opt_in = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    HL_TRY(kernel->name, cuModuleGetFunction(&p->functions[i], p->module, kernel->name));
    if (kernel->shared_bytes) HL_TRY(kernel->name, cuFuncSetAttribute(p->functions[i], opt_in, kernel->shared_bytes));
  }
  return CUDA_SUCCESS;
}

static CUresult hl_allocate(hl_program *p) {
  for (int i = 0; i < HL_ALLOCATIONS; i++) {
    const hl_allocation *allocation = &hl_allocations[i];
    CUdeviceptr address;
    HL_TRY("allocating memory", cuMemAlloc(&address, allocation->bytes ? allocation->bytes : 1));
    p->memory[i] = address;
    if (allocation->data) HL_TRY("copying a constant", cuMemcpyHtoD(address, allocation->data, allocation->bytes));
  }
  return CUDA_SUCCESS;
}

static CUresult hl_bind(hl_program *p) {
  static const cuuint32_t every_element[5] = {1, 1, 1, 1, 1};
  for (int i = 0; i < HL_ARGUMENTS; i++) {
    const hl_argument *argument = &hl_arguments[i];
    p->addresses[i] = HL_AT(argument->allocation, argument->offset);
    p->arguments[i] = &p->addresses[i];
    if (argument->view < 0) continue;
    const hl_view *view = &hl_views[argument->view];
    p->arguments[i] = &p->maps[argument->view];
    HL_TRY("encoding a tensor map",
           cuTensorMapEncodeTiled(p->arguments[i], view->type, view->rank, (void *)(uintptr_t)p->addresses[i],
                                  view->dims, view->byte_strides, view->box, every_element,
                                  CU_TENSOR_MAP_INTERLEAVE_NONE, view->swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  }
  return CUDA_SUCCESS;
}

/* The caller's own context is current again once a function of the interface returns. */
static void hl_leave(void) {
  CUcontext ours;
  cuCtxPopCurrent(&ours);
}

static CUresult hl_prepare(hl_program *p, int gpu) {
  CUcontext context;
  HL_TRY("starting the driver", cuInit(0));
  HL_TRY("finding the GPU", cuDeviceGet(&p->device, gpu));
  HL_TRY("making a context", cuDevicePrimaryCtxRetain(&context, p->device));
  p->context = context;
  HL_TRY("entering the context", cuCtxPushCurrent(context));
  CUresult status = hl_load(p);
  if (status == CUDA_SUCCESS) status = hl_allocate(p);
  if (status == CUDA_SUCCESS) status = hl_bind(p);
  hl_leave();
  return status;
}

static CUresult hl_execute(hl_program *p, const void *const *inputs, void *const *results) {
  for (int i = 0; inputs && i < HLOCC(parameter_count); i++) {
    const hlocc_array *array = &HLOCC(parameters)[i];
    if (inputs[i] && array->bytes) HL_TRY(array->name, cuMemcpyHtoD(HLOCC(address)(p, array), inputs[i], array->bytes));
  }
  CUresult status = hl_schedule(p);
  if (status != CUDA_SUCCESS) return status;
  HL_TRY("running the program", cuCtxSynchronize());
  for (int i = 0; results && i < HLOCC(result_count); i++) {
    const hlocc_array *array = &HLOCC(results)[i];
    if (results[i] && array->bytes)
      HL_TRY(array->name, cuMemcpyDtoH(results[i], HLOCC(address)(p, array), array->bytes));
  }
  return CUDA_SUCCESS;
}

CUresult HLOCC(open)(HLOCC(program) **program, int gpu) {
  enum { ALIGNMENT = 128 }; /* Of a tensor map. */
  char *block = calloc(1, sizeof(hl_program) + ALIGNMENT);
  *program = NULL;
  if (!block) return hl_fail(CUDA_ERROR_OUT_OF_MEMORY, "allocating host memory", "");
  hl_program *p = (hl_program *)(block + (ALIGNMENT - (uintptr_t)block % ALIGNMENT));
  p->unaligned = block;
  CUresult status = hl_prepare(p, gpu);
  if (status == CUDA_SUCCESS)
    *program = p;
  else
    HLOCC(close)(p);
  return status;
}

CUresult HLOCC(run)(HLOCC(program) *p, const void *const *inputs, void *const *results, uint64_t seed) {
  p->random_state[0] = 0;
  p->random_state[1] = seed;
  HL_TRY("entering the context", cuCtxPushCurrent(p->context));
  CUresult status = hl_execute(p, inputs, results);
  hl_leave();
  return status;
}

CUdeviceptr HLOCC(address)(const HLOCC(program) *p, const hlocc_array *array) {
  return HL_AT(array->allocation, array->offset);
}

void HLOCC(close)(HLOCC(program) *p) {
  if (!p) return;
  if (p->context && cuCtxPushCurrent(p->context) == CUDA_SUCCESS) {
    for (int i = 0; i < HL_ALLOCATIONS && p->memory[i]; i++) cuMemFree(p->memory[i]);
    if (p->module) cuModuleUnload(p->module);
    hl_leave();
  }
  if (p->context) cuDevicePrimaryCtxRelease(p->device);
  free(p->unaligned);
}

const char *HLOCC(error)(void) { return hl_message; }

#endif

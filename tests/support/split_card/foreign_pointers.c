/* Makes a kernel fail if it uses another device's memory, as it would on two cards without peer access. The contexts
 * of one card can read each other's memory, so such a kernel would otherwise give the right result.
 *
 * Each launch gets a copy of its parameters, in which every pointer into another context leads to unmapped addresses.
 * Finding such a pointer proves nothing, because the unused parts of a struct hold whatever was on the stack. Only a
 * kernel that follows it fails, with an illegal memory access. The kernels that had one are listed in SPLIT_CARD_LOG.
 */
#include "split_card.h"

#include <stdint.h>

enum { MOST_PARAMETERS = 1024, MOST_BYTES = 32768 }; /* CUDA allows a kernel 32,764 bytes of parameters */

typedef struct {
  void *parameters[MOST_PARAMETERS];
  uint64_t words[MOST_BYTES / sizeof(uint64_t) + MOST_PARAMETERS]; /* each parameter starts a word */
} Copy;

/* The context whose device memory `word` points into, or NULL. */
static CUcontext owner_of(uint64_t word) {
  CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_MEMORY_TYPE};
  CUcontext owner = NULL;
  unsigned type = 0;
  if (word >> 32 == 0 || word >> 48) return NULL;
  DRIVER(cuPointerGetAttributes)(2, asked, (void *[]){&owner, &type}, word);
  return type == CU_MEMORYTYPE_DEVICE ? owner : NULL;
}

/* The lower half stays, since a stale upper half may share the word with a 32-bit member that is in use. */
static uint64_t unmapped(uint64_t pointer) { return (uint32_t)pointer | 0x1ea0ULL << 32; }

/* A launch takes either a CUfunction or a CUkernel, and each has its own functions that describe it. */
static int has_parameter(CUfunction kernel, size_t index, size_t *size) {
  size_t offset;
  CUresult code = DRIVER(cuKernelGetParamInfo)((CUkernel)kernel, index, &offset, size);
  return !code || !DRIVER(cuFuncGetParamInfo)(kernel, index, &offset, size);
}

static void note(CUfunction kernel, CUcontext own, CUcontext owner) {
  const char *path = getenv("SPLIT_CARD_LOG"), *name = "a kernel";
  FILE *log = path ? fopen(path, "a") : NULL;
  if (!log) return;
  if (DRIVER(cuKernelGetName)(&name, (CUkernel)kernel)) DRIVER(cuFuncGetName)(&name, kernel);
  fprintf(log, "on device %d, with a pointer to device %d: %.300s\n", device_of(own), device_of(owner), name);
  fclose(log);
}

/* The parameters to launch `kernel` with: those given, or else the ones in `copy`. */
static void **confined(CUfunction kernel, void **given, Copy *copy) {
  CUcontext own = NULL, foreign = NULL;
  uint64_t *words = copy->words;
  size_t size;
  DRIVER(cuCtxGetCurrent)(&own);
  for (size_t index = 0; given && has_parameter(kernel, index, &size); index++) {
    if (index == MOST_PARAMETERS) return given;
    copy->parameters[index] = memcpy(words, given[index], size);
    for (size_t at = 0; at < size / sizeof *words; at++) {
      CUcontext owner = owner_of(words[at]);
      if (owner && owner != own) foreign = owner, words[at] = unmapped(words[at]);
    }
    words += (size + sizeof *words - 1) / sizeof *words;
  }
  if (foreign) note(kernel, own, foreign);
  return foreign ? copy->parameters : given;
}

/* The driver's launches, through which those of the runtime pass too. They also serve the capture of a CUDA graph. */

CUresult cuLaunchKernel(CUfunction kernel, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned shared, CUstream stream, void **parameters, void **extra) {
  Copy copy;
  parameters = confined(kernel, parameters, &copy);
  return DRIVER(cuLaunchKernel)(kernel, x, y, z, block_x, block_y, block_z, shared, stream, parameters, extra);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction kernel, void **parameters, void **extra) {
  Copy copy;
  return DRIVER(cuLaunchKernelEx)(config, kernel, confined(kernel, parameters, &copy), extra);
}

CUresult cuLaunchCooperativeKernel(CUfunction kernel, unsigned x, unsigned y, unsigned z, unsigned block_x,
                                   unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void **parameters) {
  Copy copy;
  parameters = confined(kernel, parameters, &copy);
  return DRIVER(cuLaunchCooperativeKernel)(kernel, x, y, z, block_x, block_y, block_z, shared, stream, parameters);
}

/* The runtime, cuBLAS and cuDNN ask this function for the driver's others. */
static CUresult find_in_driver(const char *name, void **found, int version, cuuint64_t flags,
                               CUdriverProcAddressQueryResult *status) {
  CUresult code = DRIVER(cuGetProcAddress)(name, found, version, flags, status);
  if (code || !*found) return code;
  if (!strcmp(name, "cuGetProcAddress") && version >= 12000) *found = find_in_driver;
  else if (flags != CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM && checked_function(name)) *found = checked_function(name);
  return code;
}

void *checked_function(const char *name) {
  if (!strcmp(name, "cuLaunchKernel")) return cuLaunchKernel;
  if (!strcmp(name, "cuLaunchKernelEx")) return cuLaunchKernelEx;
  if (!strcmp(name, "cuLaunchCooperativeKernel")) return cuLaunchCooperativeKernel;
  if (!strcmp(name, "cuGetProcAddress_v2")) return find_in_driver;
  return NULL;
}

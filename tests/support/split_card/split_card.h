/* What split_card.c and foreign_pointers.c share. */
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void *real_dlsym(void *handle, const char *name) __attribute__((visibility("hidden")));

/* The number of the device that a context stands for, or -1. */
int device_of(CUcontext context) __attribute__((visibility("hidden")));

/* The checking version of one of the driver's functions, or NULL. Only the library for contexts has this function. */
void *checked_function(const char *name) __attribute__((weak, visibility("hidden")));

#define QUOTE(name) #name
#define REAL(library, name) \
  ({ static void *found; if (!found) found = real_dlsym(dlopen(library, RTLD_LAZY), QUOTE(name)); (typeof(name) *)found; })
#define DRIVER(name) REAL("libcuda.so.1", name)
#define RUNTIME(name) REAL("libcudart.so.13", name)

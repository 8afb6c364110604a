// The device "acme" for Keyrail, whose kernels are generated. Build it and try it:
//
//   cc -std=c11 -shared -fPIC -I"$(keyrail include-dir)" acme.c -o acme.so
//   KEYRAIL_PLUGIN_PATH="$PWD" keyrail check acme --quick
//
// Keyrail writes each kernel as source text. The device only has to compile that text, and to
// launch the result. This file stands in for a chip with malloc and the system's C compiler: put
// your driver's calls there. keyrail/codegen.h says how to describe another language, such as CUDA
// C++.
#define _GNU_SOURCE

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "keyrail/codegen.h"

// The compiler must not fuse products with sums, or kernels would round otherwise than the CPU's.
#define COMPILER "cc -std=c11 -O2 -ftree-vectorize -ffp-contract=off -fno-math-errno -fwrapv -w"

static const KrApi* api;  // Keyrail's functions. A plugin links no library of Keyrail's.

static KrError* fail(const char* message) { return api->error_new(KR_ERROR_DEVICE, message, NULL); }

// ---- Memory. A handle can be any pointer-sized token, for a block that is aligned to 16 bytes.

static KrError* allocate(const KrDevice* device, uint64_t nbytes, void** handle) {
  (void)device;
  *handle = malloc(nbytes);
  return *handle ? NULL : api->error_new(KR_ERROR_MEMORY, "acme has no block that large", NULL);
}

static void release(const KrDevice* device, void* handle, uint64_t nbytes) {
  (void)device, (void)nbytes;
  free(handle);
}

// A side whose `device` is NULL is host memory, and its handle is an address.
static KrError* copy(const KrLocation* to, const KrLocation* from, uint64_t nbytes, void* stream) {
  (void)stream;
  memcpy((char*)to->handle + to->offset, (const char*)from->handle + from->offset, nbytes);
  return NULL;
}

// ---- Files for the compiler and the loader, in a private folder that lasts for one call.

typedef struct {
  char folder[1024];
  char source[1040];
  char library[1040];
  char log[1040];
} Files;

static int make_files(Files* files) {
  static _Atomic unsigned count;  // The loader would take a name that it has seen for the old file.
  const char* root = getenv("TMPDIR");
  snprintf(files->folder, sizeof files->folder, "%s/acme-%u-XXXXXX",
           root && *root ? root : P_tmpdir, count++);
  if (!mkdtemp(files->folder)) return 0;
  snprintf(files->source, sizeof files->source, "%s/kernel.c", files->folder);
  snprintf(files->library, sizeof files->library, "%s/kernel.so", files->folder);
  snprintf(files->log, sizeof files->log, "%s/log", files->folder);
  return 1;
}

static void remove_files(const Files* files) {
  unlink(files->source), unlink(files->library), unlink(files->log), rmdir(files->folder);
}

static int write_file(const char* path, const void* bytes, size_t count) {
  FILE* file = fopen(path, "wbe");
  const int is_whole = file && fwrite(bytes, 1, count, file) == count;
  return file && fclose(file) == 0 && is_whole;
}

// As a string that the caller owns.
static KrError* read_file(const char* path, KrValue* content) {
  FILE* file = fopen(path, "rbe");
  if (!file) return fail("acme's compiler left no output");
  const long size = fseek(file, 0, SEEK_END) == 0 ? ftell(file) : -1;
  char* bytes = size >= 0 && fseek(file, 0, SEEK_SET) == 0 ? malloc(size + 1) : NULL;
  const KrValue borrowed = kr_string(bytes, bytes ? fread(bytes, 1, size, file) : 0);
  KrError* error = bytes ? api->value_copy(&borrowed, content) : fail("acme cannot read a file");
  free(bytes), fclose(file);
  return error;
}

// ---- The compiler.

// Keyrail keeps compiled kernels on disk for as long as `identity` stays the same.
static KrError* describe(const KrDevice* device, KrDialect* dialect) {
  (void)device;
  dialect->identity = COMPILER " " __VERSION__;
  dialect->preamble = "#define KR_UNROLL _Pragma(\"GCC unroll 64\")";
  dialect->vector_bytes = 16;
  return NULL;
}

// The image is a shared library. On failure Keyrail shows the log together with the source.
static KrError* compile(const KrDevice* device, const char* source, KrValue* image) {
  (void)device;
  Files files;
  if (!make_files(&files)) return fail("acme cannot make a temporary folder");
  // The shell reads the folder's name from its input, so that the name needs no quoting.
  const char* command =
      "cd \"$(cat)\" && " COMPILER " -shared -fPIC kernel.c -o kernel.so -lm >log 2>&1";
  // NOLINTNEXTLINE(bugprone-command-processor): the command is a constant.
  FILE* shell = write_file(files.source, source, strlen(source)) ? popen(command, "we") : NULL;
  if (shell) fputs(files.folder, shell);
  const int has_worked = shell && pclose(shell) == 0;
  KrError* error = read_file(has_worked ? files.library : files.log, image);
  remove_files(&files);
  if (error || has_worked) return error;
  error = fail(image->as.chars);
  api->value_release(image);
  return error;
}

static KrError* load(const KrDevice* device, const void* image, uint64_t nbytes, void** kernel) {
  (void)device;
  Files files;
  if (!make_files(&files)) return fail("acme cannot make a temporary folder");
  const int is_written = write_file(files.library, image, nbytes);
  *kernel = is_written ? dlopen(files.library, RTLD_NOW | RTLD_LOCAL) : NULL;
  remove_files(&files);
  return *kernel ? NULL : fail(is_written ? dlerror() : "acme cannot write a temporary file");
}

static void unload(const KrDevice* device, void* kernel) {
  (void)device;
  dlclose(kernel);
}

// Groups do not depend on each other, so a chip would spread them over its cores.
static KrError* launch(const KrDevice* device, void* kernel, const KrLaunch* work) {
  (void)device;
  void (*entry)(void* const*, const int64_t*, int64_t);
  *(void**)&entry = dlsym(kernel, KR_CODEGEN_ENTRY);
  for (int64_t group = 0; group < work->groups; ++group) entry(work->buffers, work->numbers, group);
  return NULL;
}

// The one function that a plugin exports. If it fails, nothing that it registered remains.
KrError* keyrail_plugin_init(const KrApi* host, KrPlugin* plugin) {
  api = host;
  const KrDeviceDef device = {
      .size = sizeof device,
      .name = "acme",
      .allocate = allocate,
      .free = release,
      .copy = copy,
  };
  const KrCodegenDef compiler = {
      .size = sizeof compiler,
      .compile = compile,
      .load = load,
      .launch = launch,
      .unload = unload,
      .describe = describe,
  };

  // A kernel that you register yourself, with `api->kernel_register`, wins over a generated one.
  KrError* error = kr_plugin_begin(api, plugin, "acme");
  if (!error) error = kr_codegen_define_device(api, plugin, &device, &compiler);
  return error;
}

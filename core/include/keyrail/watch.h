// Watching devices at work: the types of `watcher_add` and `activity_run`. From ABI version 4.
//
// An *activity* is one piece of a device's work. A *watcher* is handed each activity of every
// thread before it happens, and performs it:
//
//   static KrError* count_kernels(void* data, const KrActivity* activity) {
//     if (activity->kind == KR_ACTIVITY_KERNEL) atomic_fetch_add((atomic_long*)data, 1);
//     return activity->perform(activity);
//   }
//
// Unlike a mode, a watcher does not change what runs. So adding or removing one, unlike any other
// registration, does not raise `registry_version`, and graphs keep their compiled plans. With no
// watcher, dispatch does nothing on their behalf.
#ifndef KEYRAIL_WATCH_H_
#define KEYRAIL_WATCH_H_

#include "keyrail/compile.h"

// A later release may add kinds, so just perform one that you do not know.
typedef int32_t KrActivityKind;
enum {
  // A kernel of the device's own. One that serves every device shows only in the calls it makes.
  KR_ACTIVITY_KERNEL = 1,
  KR_ACTIVITY_PART = 2,      // One run of a part that the device compiled.
  KR_ACTIVITY_COPY = 3,      // One call of the device's `copy` or `copy_between`.
  KR_ACTIVITY_FALLBACK = 4,  // A round trip through the host, with its copies and kernels inside.
  // With a `stream`, that stream waits for an event. With none, the calling thread waits for an
  // event or for the whole device.
  KR_ACTIVITY_WAIT = 5,
};

// What one run of a part is meant to compute. Values have the numbers that its compiler saw. Each
// function fails with KR_ERROR_VALUE on a bad argument.
typedef struct KrWatchedPart KrWatchedPart;
struct KrWatchedPart {
  uint64_t size;   // Its maker's sizeof, which says what entries it has.
  uint64_t flags;  // KR_COMPILE_MAY_ROUND
  int32_t num_nodes;
  int32_t num_inputs;
  int32_t num_results;
  int32_t reserved;
  const int32_t* inputs;  // The numbers of the values that KrPartCall describes.
  const int32_t* results;
  KrTensor* const* tensors;  // KrPartCall.tensors. A result may lie on the memory of an input.
  // The part's own nodes, in order, from 0. What it gives lasts as long as the activity.
  KrError* (*node)(const KrWatchedPart* self, int32_t index, KrGraphNode* out);
  // Gives an owned list of tensors for some inputs or results, whose layouts tell where their
  // elements are. Each is the tensor itself, or for a kept value a view of a new copy, which
  // KrKeptDef.restore writes on the current stream. Views of one kept value share that copy.
  KrError* (*plain)(const KrWatchedPart* self, const int32_t* numbers, int32_t count, KrValue* out);
};

// It and all that it points to are borrowed, on this thread, until `watch` returns. Fields that do
// not apply to its kind are zero. For `activity_run`, set `size`; the host copies it.
struct KrActivity {
  uint64_t size;
  KrActivityKind kind;
  int32_t reserved;
  const char* name;  // Of the operator or the part, or a word. It may hold any bytes.
  const KrDevice* device;
  KrStream* stream;  // Where its work is queued. NULL if the calling thread does the work.
  // Does it, or queues it. Pass the very pointer that you were given. A kernel or a part may fail
  // with KR_ERROR_DECLINED, and has then done nothing. Activities that it causes are shown too.
  KrError* (*perform)(const KrActivity* self);
  void* data;  // For `perform` alone.

  // A kernel's three arguments, in the form that it asked for. `results` are final after `perform`,
  // and may be the very elements of an argument. A fallback has `call` and `args`, unless it was
  // only announced: then it takes no time.
  const KrCall* call;
  const KrValue* args;
  const KrValue* results;
  const char* plugin;  // A kernel's. NULL if the program registered it.

  const KrWatchedPart* part;

  // A copy's.
  const KrDevice* to;
  const KrDevice* from;
  uint64_t nbytes;
};

enum {
  // It runs inside the watchers that lack this flag, so that it does not time their work.
  KR_WATCHER_INNERMOST = 1 << 0,
};

typedef struct KrWatcherDef {
  uint64_t size;
  uint64_t flags;
  // Required. Calls `perform` once and returns what that gave, or returns an error of its own,
  // which fails the program's call. It runs on the activity's thread, on several at once, with no
  // host lock held. It may use all of KrApi: no watcher is shown the work that it causes itself.
  // A call that has begun may still reach it after `unregister`.
  KrError* (*watch)(void* data, const KrActivity* activity);
  void* data;
  // Called once, on any thread, after it was removed (or refused) and its last call has returned.
  void (*destroy)(void* data);
} KrWatcherDef;

#endif  // KEYRAIL_WATCH_H_

// Keyrail's C ABI: the host's function table, and the two entry points. Include only this header,
// unless you compile graphs (compile.h), read them (graph.h), watch devices (watch.h) or have
// kernels generated (codegen.h). base.h states the conventions of ownership and thread safety that
// hold wherever a comment is silent.
#ifndef KEYRAIL_KEYRAIL_H_
#define KEYRAIL_KEYRAIL_H_

#include "keyrail/base.h"
#include "keyrail/device.h"
#include "keyrail/op.h"
#include "keyrail/symbolic.h"
#include "keyrail/tensor.h"
#include "keyrail/value.h"

// A plugin while it registers. Valid only during `keyrail_plugin_init`, on that thread.
typedef struct KrPlugin KrPlugin;

// Names one registration. Never 0, and never reused.
typedef uint64_t KrRegistration;

// A file that the loader has tried. Immortal and immutable.
typedef struct KrPluginInfo {
  const char* name;
  const char* path;
  const char* error;  // Why it was refused, or NULL if it loaded.
} KrPluginInfo;

// Returns NULL to go on, or an error, usually KR_ERROR_INTERRUPTED, to stop.
typedef KrError* (*KrInterruptHook)(void);

// Immortal. It only grows at the end.
typedef struct KrApi {
  uint64_t size;
  uint64_t abi_version;

  // ---- Errors

  // Copies the message and retains the payload, which may be NULL. Never returns NULL.
  KrError* (*error_new)(KrErrorCode code, const char* message, KrObject* payload);
  void (*error_free)(KrError* error);  // Accepts NULL.

  // ---- Objects and values

  KrError* (*object_type_new)(const KrObjectType* def, const KrObjectType** immortal);
  // The payload starts zeroed.
  KrError* (*object_new)(const KrObjectType* type, uint64_t payload_bytes, KrObject** out);
  // Accepts NULL. However long a chain of objects this frees, it uses bounded stack.
  void (*release)(KrObject* object);
  // A weak reference keeps the address from being reused, and nothing else alive.
  void (*weak_retain)(KrObject* object);
  void (*weak_release)(KrObject* object);
  // Takes a strong reference and returns 1, unless the object is dead.
  int32_t (*weak_lock)(KrObject* object);
  // Makes an owned value. Lists and strings are copied, objects retained.
  KrError* (*value_copy)(const KrValue* value, KrValue* out);
  void (*value_release)(KrValue* value);  // Leaves none.
  // Makes an owned list of nones. Store owned values through `*items`.
  KrError* (*list_new)(uint32_t count, KrValue* out, KrValue** items);

  // ---- Tensors. None of these is dispatched, so no mode sees them.

  // `flags` is 0 or KR_STORAGE_NO_DATA. Memory starts uninitialised.
  KrError* (*storage_new)(const KrDevice* device, KrSize nbytes, uint32_t flags, KrStorage** out);
  // A storage with no data that has the size, device and address of `original`.
  KrError* (*storage_twin)(const KrStorage* original, KrStorage** out);
  // Gives memory to a storage that has none. Every tensor on it sees that.
  KrError* (*storage_allocate)(KrStorage* storage);
  // Grows a storage and keeps its bytes. Fails if it is imported or pinned.
  KrError* (*storage_grow)(KrStorage* storage, KrSize nbytes);
  // Adds 1 or -1 to the count of exports that forbid moving the memory.
  void (*storage_pin)(KrStorage* storage, int32_t change);
  // Copies bytes between any two devices, in order with their current streams.
  KrError* (*storage_copy)(KrStorage* to, uint64_t to_offset, KrStorage* from, uint64_t from_offset,
                           uint64_t nbytes);
  // A tensor on a new storage that just holds it; `flags` as for `storage_new`.
  KrError* (*tensor_new)(const KrDevice* device, const KrLayout* layout, uint32_t flags,
                         KrTensor** out);
  // A tensor, with no keys, that lies inside `storage`. `flags` is 0 or KR_TENSOR_READ_ONLY.
  KrError* (*tensor_view)(KrStorage* storage, const KrLayout* layout, uint32_t flags,
                          KrTensor** out);
  // Makes an existing tensor such a view. It keeps its identity, keys and attachments.
  KrError* (*tensor_set_view)(KrTensor* tensor, KrStorage* storage, const KrLayout* layout,
                              uint32_t flags);
  KrOverlap (*tensor_overlap)(const KrTensor* a, const KrTensor* b);
  // A tensor or a storage has one slot for each `owner`, usually a mode's instance, which it holds
  // weakly. Setting copies the value; setting none empties the slot. A slot is released with its
  // target, or at the target's next `attachment_set` after the owner died.
  KrError* (*attachment_set)(KrObject* target, KrObject* owner, const KrValue* value);
  KrError* (*attachment_get)(KrObject* target, const KrObject* owner, KrValue* out);  // Or none.

  // ---- DLPack

  // Validates and wraps foreign memory. After a success `release(context)`, if not NULL, is called
  // once, on any thread, outside all locks, when no tensor and no queued work needs the memory.
  // After a failure it is never called.
  KrError* (*dlpack_import)(const DLTensor* source, uint32_t flags, void (*release)(void* context),
                            void* context, KrTensor** out);
  // If `managed` (a DLManagedTensorVersioned, or a DLManagedTensor unless `versioned`) is one of
  // this host's exports, gives a tensor on the same storage; otherwise NULL. Calls no deleter.
  KrError* (*dlpack_recognize)(const void* managed, int32_t versioned, KrTensor** out);
  // An export pins the storage until its deleter runs, which any thread may do at any time. Call
  // the operator `share_data` first, so that modes can object, and before a writable export the
  // service `autograd::note_export`, if it is defined. `flags` are DLPack's, added to the
  // tensor's own. The legacy form cannot say "read-only", so it refuses such a tensor.
  KrError* (*dlpack_export)(const KrTensor* tensor, uint64_t flags, DLManagedTensorVersioned** out);
  KrError* (*dlpack_export_legacy)(const KrTensor* tensor, DLManagedTensor** out);

  // ---- Registration. `plugin` is the one given to `keyrail_plugin_init`, or NULL at any other
  // time. `undo` may be NULL. The newest kernel or attribute wins.

  // A plugin's first call; use `kr_plugin_begin`.
  KrError* (*plugin_begin)(KrPlugin* plugin, const char* name, uint64_t abi_version);
  KrError* (*op_define)(KrPlugin* plugin, const KrOpDef* def, KrRegistration* undo);
  KrError* (*kernel_register)(KrPlugin* plugin, const KrKernelDef* def, KrRegistration* undo);
  // An attribute that computes something is the KR_OP of a service.
  KrError* (*attribute_set)(KrPlugin* plugin, const char* op, const char* name,
                            const KrValue* value, KrRegistration* undo);
  // Tensors hold on to keys and devices, so these two last once their plugin has loaded.
  KrError* (*key_define)(KrPlugin* plugin, const KrKeyDef* def);
  KrError* (*device_define)(KrPlugin* plugin, const KrDeviceDef* def);
  // Uncovers what the registration overrode. Does nothing the second time.
  void (*unregister)(KrRegistration registration);

  // ---- Looking things up. The `_get` functions intern the name, and take a lock: keep the result.

  KrError* (*op_get)(const char* name, const KrOp** out);
  const KrOp* (*op_find)(const char* name);  // NULL unless it is defined.
  KrError* (*op_list)(KrValue* ops);         // The defined ones, by name.
  // A list of [role, target or none, plugin or none], one for each kernel in force.
  KrError* (*op_kernels)(const KrOp* op, KrValue* kernels);
  KrError* (*attribute_get)(const KrOp* op, const char* name, KrValue* out);  // Or none.
  KrError* (*key_get)(const char* name, const KrKey** out);
  KrError* (*key_list)(KrValue* names);  // The defined ones, outermost first.

  // ---- Calls. `results` has room for the schema's results. Missing arguments take defaults.

  KrError* (*call)(const KrOp* op, const KrValue* args, int32_t num_args, KrValue* results);
  // The same, but calls `yield(context)` on this thread, at most once, before the first long kernel
  // or wait. An interpreter lets go of its lock there. While any call has yielded, the host calls
  // the service `host::claim(Any target) -> Object?`, if it is defined, before it changes the
  // layout of a tensor or moves a storage. The embedder keeps its other threads off the target
  // while the result lives.
  KrError* (*call_yielding)(const KrOp* op, const KrValue* args, int32_t num_args, KrValue* results,
                            void (*yield)(void* context), void* context);
  // Says that long work follows. The host does so itself for large kernels and for waits.
  void (*yield)(void);
  // Runs every check that eager execution runs, and the rule, and stops. Takes all arguments. New
  // results have no data and no keys; views are real views; a written argument is returned as it
  // is, so an in-place view changes nothing: infer its origin for the new layout. Other results
  // stay none, unless the rule gives them. `symbols` is any symbol of the owner that should supply
  // data-dependent sizes; with NULL they are a KR_ERROR_DATA_DEPENDENT. KR_ERROR_NOT_IMPLEMENTED:
  // it has no rule.
  KrError* (*infer)(const KrOp* op, const KrValue* args, const KrSym* symbols, KrValue* results);
  // Runs the decomposition, whose calls are dispatched as usual. Takes all arguments. Its results
  // may differ from the rule's in strides and aliasing. KR_ERROR_NOT_IMPLEMENTED: it has none.
  KrError* (*decompose)(const KrOp* op, const KrValue* args, KrValue* results);
  // For the rule of a KR_OP_DYNAMIC_SHAPE operator: a size within inclusive bounds.
  KrError* (*unknown_size)(KrCall* call, KrSize min, KrSize max, KrSize* out);
  // For its device kernel, whose results come unallocated: sets one's shape, row-major, and
  // allocates it.
  KrError* (*result_allocate)(KrTensor* result, const int64_t* shape);

  // ---- Modes. All of this state is the calling thread's.
  //
  // A call's keys are its tensors', plus those with an instance pushed, plus the included ones,
  // minus the excluded ones. The outermost that has a handler gets the call. While the handler
  // runs, its instance is popped, the keys before it are excluded, and so is its own unless another
  // instance waits. So it continues by calling `call` again.

  // Retains the instance, and lifts any exclusion of the key until the matching pop.
  KrError* (*mode_push)(const KrKey* key, KrObject* instance);
  KrError* (*mode_pop)(const KrKey* key, KrObject* instance);  // Fails unless it is the top.
  KrObject* (*mode_top)(const KrKey* key);                     // Borrowed, or NULL.
  uint64_t (*keys_active)(void);  // The keys of a call that has no tensors.
  // Each adds, then removes, and returns the set as it was.
  uint64_t (*keys_include)(uint64_t add, uint64_t remove);
  uint64_t (*keys_exclude)(uint64_t add, uint64_t remove);
  // An immutable snapshot of the modes, keys, current streams and fallback setting, for any thread
  // to take on. Restoring NULL clears them. A handler must put back what it found before returning.
  KrError* (*context_capture)(KrObject** out);
  KrError* (*context_restore)(KrObject* context);

  // ---- Devices

  // Takes "cuda" (which is "cuda:0") or "cuda:1". The device need not exist.
  KrError* (*device_get)(const char* label, const KrDevice** out);
  // Starts its driver if need be, and fails with the reason if it cannot run here.
  KrError* (*device_check)(const KrDevice* device);
  // The host's copy, immortal, or NULL if no plugin has defined the kind.
  const KrDeviceDef* (*device_def)(const char* type);
  KrError* (*device_types)(KrValue* names);   // The kinds that are defined. Starts no driver.
  KrError* (*device_list)(KrValue* devices);  // Those that can run here. Starts every driver.
  const KrDevice* (*device_host)(void);       // NULL if none is loaded.
  // Where factories put results, for the whole process. It starts as the host device.
  const KrDevice* (*device_default)(void);
  void (*device_set_default)(const KrDevice* device);
  KrError* (*device_synchronize)(const KrDevice* device);  // Waits for all its streams.
  KrError* (*memory_stats)(const KrDevice* device, KrMemoryStats* stats);
  void (*memory_reset_peak)(const KrDevice* device);
  KrError* (*memory_empty_cache)(const KrDevice* device);
  // A list of [operator, round trips through the host device].
  KrError* (*fallback_counts)(const KrDevice* device, int32_t reset, KrValue* counts);
  // Whether this thread may fall back. Returns the previous setting.
  int32_t (*fallback_allow)(int32_t allowed);

  // ---- Streams. On a synchronous device they exist and do nothing.

  KrError* (*stream_new)(const KrDevice* device, KrStream** out);
  KrError* (*stream_current)(const KrDevice* device, KrStream** out);
  KrError* (*stream_set_current)(KrStream* stream);  // For this thread, on the stream's device.
  KrError* (*stream_wait)(KrStream* stream, KrEvent* event);  // Later work waits for the event.
  KrError* (*event_record)(KrStream* stream, KrEvent** out);
  int32_t (*event_done)(KrEvent* event);
  KrError* (*event_synchronize)(KrEvent* event);
  // An event that also notes when its stream reached it. On a synchronous device that is now.
  KrError* (*event_record_timed)(KrStream* stream, KrEvent** out);
  // Waits for two such events of one device, and gives the time from the first to the second.
  KrError* (*event_elapsed)(KrEvent* start, KrEvent* end, double* seconds);

  // ---- Plugins. They are never unloaded. One that is refused leaves nothing registered.

  // Loads one file. Loading it again after a success does nothing. `info` may be NULL.
  KrError* (*plugin_load)(const char* path, const KrPluginInfo** info);
  // Tries each *.so in the folder `plugins` beside the core, then the folders and files of
  // KEYRAIL_PLUGIN_PATH (separated by colons). Refusals are recorded, not returned.
  KrError* (*plugin_load_default)(void);
  const KrPluginInfo* (*plugin_at)(int32_t index);  // NULL past the last.

  // ---- Caches. Neither of these takes a lock.

  // Goes up after each registration, and each that is undone. Read it before you look something up:
  // the answer holds for as long as this stays the same.
  uint64_t (*registry_version)(void);
  // How often a call has found no dispatch table for its operator, and has built one.
  uint64_t (*dispatch_tables_built)(void);

  // ---- Interrupts

  // Whoever makes a long run of calls, such as a graph's executor, asks this now and then, with no
  // lock held, and stops with its error. It gives NULL unless a hook is set and objects.
  KrError* (*interrupt_check)(void);
  // Sets the hook for the whole process, or clears it with NULL, and returns the one before. It is
  // called on the thread that asks, maybe just after it was replaced, and has to be quick.
  KrInterruptHook (*interrupt_set_hook)(KrInterruptHook hook);

  // ---- From ABI version 2

  // Counts from the start of the process, or from the last call that had `reset`.
  KrError* (*transfer_stats)(const KrDevice* device, int32_t reset, KrTransferStats* stats);
  // For a caller that is about to run a call of `device` outside Keyrail, on the host. Counts that
  // as a fallback of `op`, which need not be defined. KR_ERROR_DEVICE: this thread allows none.
  KrError* (*fallback_announce)(const KrDevice* device, const KrOp* op);

  // ---- From ABI version 4. keyrail/watch.h has the types, and explains them.

  // Shows a watcher the work of devices, until `unregister`. `plugin` and `undo` are as above.
  KrError* (*watcher_add)(KrPlugin* plugin, const KrWatcherDef* def, KrRegistration* undo);
  // Whether any watcher would be shown this thread's work. It takes no lock.
  int32_t (*is_watched)(void);
  // Performs an activity in sight of the watchers. The host does so for its own work, and a plugin
  // for what it runs without the host, such as the parts of a graph.
  KrError* (*activity_run)(const KrActivity* activity);
} KrApi;

// For a program that links the core: pass KR_ABI_VERSION. NULL if the core is older than that.
KR_EXPORT const KrApi* keyrail_get_api(uint64_t abi_version);

// The one function that a plugin exports. It calls `kr_plugin_begin`, and then registers. If it
// returns an error, or any of its registrations failed, they are all undone.
KR_EXPORT KrError* keyrail_plugin_init(const KrApi* api, KrPlugin* plugin);

// Names the plugin. Return its error at once: the table may be shorter than your header's.
static inline KrError* kr_plugin_begin(const KrApi* api, KrPlugin* plugin, const char* name) {
  return api->plugin_begin(plugin, name, KR_ABI_VERSION);
}

#endif  // KEYRAIL_KEYRAIL_H_

// Pins the offset and size of every field of the C ABI: this file compiles only while they hold.
// Add a line for a new field, and never change one.

#include "keyrail/compile.h"
#include "keyrail/graph.h"
#include "keyrail/keyrail.h"
#include "keyrail/watch.h"

#define PIN(type, field, offset, size)                                                     \
  _Static_assert(offsetof(type, field) == (offset) && sizeof(((type*)0)->field) == (size), \
                 #type "." #field " moved")

// NOLINTBEGIN(bugprone-sizeof-expression)

PIN(KrObjectType, size, 0, 8);
PIN(KrObjectType, name, 8, 8);
PIN(KrObjectType, destroy, 16, 8);
PIN(KrObjectType, visit, 24, 8);

PIN(KrObject, strong, 0, 4);
PIN(KrObject, weak, 4, 4);
PIN(KrObject, type, 8, 8);

PIN(KrError, code, 0, 4);
PIN(KrError, reserved, 4, 4);
PIN(KrError, message, 8, 8);
PIN(KrError, op, 16, 8);
PIN(KrError, plugin, 24, 8);
PIN(KrError, payload, 32, 8);

PIN(KrValue, tag, 0, 4);
PIN(KrValue, count, 4, 4);
PIN(KrValue, as, 8, 8);

PIN(KrSymTable, size, 0, 8);
PIN(KrSymTable, apply, 8, 8);
PIN(KrSymTable, test, 16, 8);
PIN(KrSymTable, specialize, 24, 8);
PIN(KrSymTable, fresh, 32, 8);
PIN(KrSymTable, describe, 40, 8);
PIN(KrSymTable, hint, 48, 8);
PIN(KrSymTable, explain, 56, 8);

PIN(KrSym, table, 0, 8);
PIN(KrSym, owner, 8, 8);

PIN(KrStorage, object, 0, 16);
PIN(KrStorage, data, 16, 8);
PIN(KrStorage, device, 24, 8);
PIN(KrStorage, nbytes, 32, 8);
PIN(KrStorage, address, 40, 8);
PIN(KrStorage, version, 48, 8);
PIN(KrStorage, keys, 56, 8);
PIN(KrStorage, flags, 64, 4);
PIN(KrStorage, pins, 68, 4);
PIN(KrStorage, uncounted_writes, 72, 8);

PIN(KrLayout, ndim, 0, 4);
PIN(KrLayout, dtype, 4, 4);
PIN(KrLayout, shape, 8, 8);
PIN(KrLayout, strides, 16, 8);
PIN(KrLayout, offset, 24, 8);

PIN(KrTensor, object, 0, 16);
PIN(KrTensor, dl, 16, 48);
PIN(KrTensor, layout, 64, 32);
PIN(KrTensor, numel, 96, 8);
PIN(KrTensor, storage, 104, 8);
PIN(KrTensor, device, 112, 8);
PIN(KrTensor, keys, 120, 8);
PIN(KrTensor, flags, 128, 4);
PIN(KrTensor, itemsize, 132, 4);
PIN(KrTensor, binding, 136, 8);

PIN(KrDevice, type, 0, 8);
PIN(KrDevice, label, 8, 8);
PIN(KrDevice, index, 16, 4);
PIN(KrDevice, flags, 20, 4);
PIN(KrDevice, dl, 24, 8);
PIN(KrDevice, data, 32, 8);

PIN(KrStream, object, 0, 16);
PIN(KrStream, device, 16, 8);
PIN(KrStream, handle, 24, 8);

PIN(KrEvent, object, 0, 16);
PIN(KrEvent, device, 16, 8);
PIN(KrEvent, handle, 24, 8);

PIN(KrLocation, device, 0, 8);
PIN(KrLocation, handle, 8, 8);
PIN(KrLocation, offset, 16, 8);

PIN(KrDeviceDef, size, 0, 8);
PIN(KrDeviceDef, name, 8, 8);
PIN(KrDeviceDef, flags, 16, 4);
PIN(KrDeviceDef, dl_type, 20, 4);
PIN(KrDeviceDef, data, 24, 8);
PIN(KrDeviceDef, allocate, 32, 8);
PIN(KrDeviceDef, free, 40, 8);
PIN(KrDeviceDef, copy, 48, 8);
PIN(KrDeviceDef, start, 56, 8);
PIN(KrDeviceDef, stream_create, 64, 8);
PIN(KrDeviceDef, stream_destroy, 72, 8);
PIN(KrDeviceDef, stream_wait, 80, 8);
PIN(KrDeviceDef, event_record, 88, 8);
PIN(KrDeviceDef, event_done, 96, 8);
PIN(KrDeviceDef, event_synchronize, 104, 8);
PIN(KrDeviceDef, event_destroy, 112, 8);
PIN(KrDeviceDef, peak_flops, 120, 8);
PIN(KrDeviceDef, peak_bytes_per_second, 128, 8);
PIN(KrDeviceDef, peak_matrix_flops, 136, 8);
PIN(KrDeviceDef, dtypes, 144, 8);
PIN(KrDeviceDef, stats, 152, 8);
PIN(KrDeviceDef, event_record_timed, 160, 8);
PIN(KrDeviceDef, event_elapsed, 168, 8);
PIN(KrDeviceDef, dlpack_stream_wait, 176, 8);
PIN(KrDeviceDef, dlpack_stream, 184, 8);
PIN(KrDeviceDef, compile, 192, 8);
PIN(KrDeviceDef, copy_between, 200, 8);

PIN(KrMemoryStats, size, 0, 8);
PIN(KrMemoryStats, allocated_bytes, 8, 8);
PIN(KrMemoryStats, peak_bytes, 16, 8);
PIN(KrMemoryStats, reserved_bytes, 24, 8);
PIN(KrMemoryStats, allocations, 32, 8);
PIN(KrMemoryStats, device_allocations, 40, 8);

PIN(KrTransferStats, size, 0, 8);
PIN(KrTransferStats, to_device, 8, 8);
PIN(KrTransferStats, to_host, 16, 8);
PIN(KrTransferStats, between_devices, 24, 8);

PIN(KrParam, name, 0, 8);
PIN(KrParam, type, 8, 4);
PIN(KrParam, flags, 12, 4);
PIN(KrParam, tags, 16, 4);
PIN(KrParam, item_tags, 20, 4);
PIN(KrParam, alias, 24, 4);
PIN(KrParam, reserved, 28, 4);
PIN(KrParam, default_value, 32, 16);

PIN(KrSchema, text, 0, 8);
PIN(KrSchema, doc, 8, 8);
PIN(KrSchema, plugin, 16, 8);
PIN(KrSchema, tags, 24, 8);
PIN(KrSchema, num_args, 32, 4);
PIN(KrSchema, num_results, 36, 4);
PIN(KrSchema, args, 40, 8);
PIN(KrSchema, results, 48, 8);
PIN(KrSchema, form, 56, 4);
PIN(KrSchema, reserved, 60, 4);
PIN(KrSchema, origin, 64, 8);
PIN(KrSchema, in_place, 72, 8);
PIN(KrSchema, out, 80, 8);
PIN(KrSchema, pure, 88, 8);

PIN(KrOp, name, 0, 8);
PIN(KrOp, schema, 8, 8);

PIN(KrOpDef, size, 0, 8);
PIN(KrOpDef, schema, 8, 8);
PIN(KrOpDef, doc, 16, 8);
PIN(KrOpDef, tags, 24, 8);
PIN(KrOpDef, derive, 32, 4);
PIN(KrOpDef, reserved, 36, 4);

PIN(KrCall, op, 0, 8);
PIN(KrCall, data, 8, 8);
PIN(KrCall, num_args, 16, 4);
PIN(KrCall, num_results, 20, 4);
PIN(KrCall, device, 24, 8);
PIN(KrCall, stream, 32, 8);
PIN(KrCall, instance, 40, 8);
PIN(KrCall, promoted_args, 48, 4);
PIN(KrCall, promoted_dtype, 52, 4);

PIN(KrKernelDef, size, 0, 8);
PIN(KrKernelDef, op, 8, 8);
PIN(KrKernelDef, target, 16, 8);
PIN(KrKernelDef, role, 24, 4);
PIN(KrKernelDef, flags, 28, 4);
PIN(KrKernelDef, num_args, 32, 4);
PIN(KrKernelDef, reserved, 36, 4);
PIN(KrKernelDef, dtypes, 40, 8);
PIN(KrKernelDef, kernel, 48, 8);
PIN(KrKernelDef, data, 56, 8);
PIN(KrKernelDef, destroy, 64, 8);
PIN(KrKernelDef, abi_version, 72, 8);

PIN(KrKey, name, 0, 8);
PIN(KrKey, mask, 8, 8);

PIN(KrKeyDef, size, 0, 8);
PIN(KrKeyDef, name, 8, 8);
PIN(KrKeyDef, before, 16, 8);
PIN(KrKeyDef, after, 24, 8);
PIN(KrKeyDef, flags, 32, 4);
PIN(KrKeyDef, reserved, 36, 4);

PIN(KrPluginInfo, name, 0, 8);
PIN(KrPluginInfo, path, 8, 8);
PIN(KrPluginInfo, error, 16, 8);

PIN(KrApi, size, 0, 8);
PIN(KrApi, abi_version, 8, 8);
PIN(KrApi, error_new, 16, 8);
PIN(KrApi, error_free, 24, 8);
PIN(KrApi, object_type_new, 32, 8);
PIN(KrApi, object_new, 40, 8);
PIN(KrApi, release, 48, 8);
PIN(KrApi, weak_retain, 56, 8);
PIN(KrApi, weak_release, 64, 8);
PIN(KrApi, weak_lock, 72, 8);
PIN(KrApi, value_copy, 80, 8);
PIN(KrApi, value_release, 88, 8);
PIN(KrApi, list_new, 96, 8);
PIN(KrApi, storage_new, 104, 8);
PIN(KrApi, storage_twin, 112, 8);
PIN(KrApi, storage_allocate, 120, 8);
PIN(KrApi, storage_grow, 128, 8);
PIN(KrApi, storage_pin, 136, 8);
PIN(KrApi, storage_copy, 144, 8);
PIN(KrApi, tensor_new, 152, 8);
PIN(KrApi, tensor_view, 160, 8);
PIN(KrApi, tensor_set_view, 168, 8);
PIN(KrApi, tensor_overlap, 176, 8);
PIN(KrApi, attachment_set, 184, 8);
PIN(KrApi, attachment_get, 192, 8);
PIN(KrApi, dlpack_import, 200, 8);
PIN(KrApi, dlpack_recognize, 208, 8);
PIN(KrApi, dlpack_export, 216, 8);
PIN(KrApi, dlpack_export_legacy, 224, 8);
PIN(KrApi, plugin_begin, 232, 8);
PIN(KrApi, op_define, 240, 8);
PIN(KrApi, kernel_register, 248, 8);
PIN(KrApi, attribute_set, 256, 8);
PIN(KrApi, key_define, 264, 8);
PIN(KrApi, device_define, 272, 8);
PIN(KrApi, unregister, 280, 8);
PIN(KrApi, op_get, 288, 8);
PIN(KrApi, op_find, 296, 8);
PIN(KrApi, op_list, 304, 8);
PIN(KrApi, op_kernels, 312, 8);
PIN(KrApi, attribute_get, 320, 8);
PIN(KrApi, key_get, 328, 8);
PIN(KrApi, key_list, 336, 8);
PIN(KrApi, call, 344, 8);
PIN(KrApi, call_yielding, 352, 8);
PIN(KrApi, yield, 360, 8);
PIN(KrApi, infer, 368, 8);
PIN(KrApi, decompose, 376, 8);
PIN(KrApi, unknown_size, 384, 8);
PIN(KrApi, result_allocate, 392, 8);
PIN(KrApi, mode_push, 400, 8);
PIN(KrApi, mode_pop, 408, 8);
PIN(KrApi, mode_top, 416, 8);
PIN(KrApi, keys_active, 424, 8);
PIN(KrApi, keys_include, 432, 8);
PIN(KrApi, keys_exclude, 440, 8);
PIN(KrApi, context_capture, 448, 8);
PIN(KrApi, context_restore, 456, 8);
PIN(KrApi, device_get, 464, 8);
PIN(KrApi, device_check, 472, 8);
PIN(KrApi, device_def, 480, 8);
PIN(KrApi, device_types, 488, 8);
PIN(KrApi, device_list, 496, 8);
PIN(KrApi, device_host, 504, 8);
PIN(KrApi, device_default, 512, 8);
PIN(KrApi, device_set_default, 520, 8);
PIN(KrApi, device_synchronize, 528, 8);
PIN(KrApi, memory_stats, 536, 8);
PIN(KrApi, memory_reset_peak, 544, 8);
PIN(KrApi, memory_empty_cache, 552, 8);
PIN(KrApi, fallback_counts, 560, 8);
PIN(KrApi, fallback_allow, 568, 8);
PIN(KrApi, stream_new, 576, 8);
PIN(KrApi, stream_current, 584, 8);
PIN(KrApi, stream_set_current, 592, 8);
PIN(KrApi, stream_wait, 600, 8);
PIN(KrApi, event_record, 608, 8);
PIN(KrApi, event_done, 616, 8);
PIN(KrApi, event_synchronize, 624, 8);
PIN(KrApi, event_record_timed, 632, 8);
PIN(KrApi, event_elapsed, 640, 8);
PIN(KrApi, plugin_load, 648, 8);
PIN(KrApi, plugin_load_default, 656, 8);
PIN(KrApi, plugin_at, 664, 8);
PIN(KrApi, registry_version, 672, 8);
PIN(KrApi, dispatch_tables_built, 680, 8);
PIN(KrApi, interrupt_check, 688, 8);
PIN(KrApi, interrupt_set_hook, 696, 8);
PIN(KrApi, transfer_stats, 704, 8);
PIN(KrApi, fallback_announce, 712, 8);
PIN(KrApi, watcher_add, 720, 8);
PIN(KrApi, is_watched, 728, 8);
PIN(KrApi, activity_run, 736, 8);

PIN(KrGraphValue, size, 0, 8);
PIN(KrGraphValue, layout, 8, 32);
PIN(KrGraphValue, device, 40, 8);
PIN(KrGraphValue, constant, 48, 8);
PIN(KrGraphValue, producer, 56, 4);
PIN(KrGraphValue, base, 60, 4);
PIN(KrGraphValue, last_use, 64, 4);
PIN(KrGraphValue, reserved, 68, 4);
PIN(KrGraphValue, flags, 72, 8);

PIN(KrGraphNode, size, 0, 8);
PIN(KrGraphNode, op, 8, 8);
PIN(KrGraphNode, args, 16, 8);
PIN(KrGraphNode, results, 24, 8);
PIN(KrGraphNode, flags, 32, 4);
PIN(KrGraphNode, reserved, 36, 4);

PIN(KrPartCall, device, 0, 8);
PIN(KrPartCall, data, 8, 8);
PIN(KrPartCall, stream, 16, 8);
PIN(KrPartCall, tensors, 24, 8);

PIN(KrPartDef, size, 0, 8);
PIN(KrPartDef, name, 8, 8);
PIN(KrPartDef, nodes, 16, 8);
PIN(KrPartDef, num_nodes, 24, 4);
PIN(KrPartDef, flags, 28, 4);
PIN(KrPartDef, run, 32, 8);
PIN(KrPartDef, data, 40, 8);
PIN(KrPartDef, destroy, 48, 8);

PIN(KrKeptDef, size, 0, 8);
PIN(KrKeptDef, value, 8, 4);
PIN(KrKeptDef, reserved, 12, 4);
PIN(KrKeptDef, nbytes, 16, 8);
PIN(KrKeptDef, restore, 24, 8);
PIN(KrKeptDef, data, 32, 8);
PIN(KrKeptDef, destroy, 40, 8);

PIN(KrCompilation, size, 0, 8);
PIN(KrCompilation, num_nodes, 8, 4);
PIN(KrCompilation, num_values, 12, 4);
PIN(KrCompilation, node, 16, 8);
PIN(KrCompilation, value, 24, 8);
PIN(KrCompilation, take, 32, 8);
PIN(KrCompilation, flags, 40, 8);
PIN(KrCompilation, keep, 48, 8);

PIN(KrWatchedPart, size, 0, 8);
PIN(KrWatchedPart, flags, 8, 8);
PIN(KrWatchedPart, num_nodes, 16, 4);
PIN(KrWatchedPart, num_inputs, 20, 4);
PIN(KrWatchedPart, num_results, 24, 4);
PIN(KrWatchedPart, reserved, 28, 4);
PIN(KrWatchedPart, inputs, 32, 8);
PIN(KrWatchedPart, results, 40, 8);
PIN(KrWatchedPart, tensors, 48, 8);
PIN(KrWatchedPart, node, 56, 8);
PIN(KrWatchedPart, plain, 64, 8);

PIN(KrActivity, size, 0, 8);
PIN(KrActivity, kind, 8, 4);
PIN(KrActivity, reserved, 12, 4);
PIN(KrActivity, name, 16, 8);
PIN(KrActivity, device, 24, 8);
PIN(KrActivity, stream, 32, 8);
PIN(KrActivity, perform, 40, 8);
PIN(KrActivity, data, 48, 8);
PIN(KrActivity, call, 56, 8);
PIN(KrActivity, args, 64, 8);
PIN(KrActivity, results, 72, 8);
PIN(KrActivity, plugin, 80, 8);
PIN(KrActivity, part, 88, 8);
PIN(KrActivity, to, 96, 8);
PIN(KrActivity, from, 104, 8);
PIN(KrActivity, nbytes, 112, 8);

PIN(KrWatcherDef, size, 0, 8);
PIN(KrWatcherDef, flags, 8, 8);
PIN(KrWatcherDef, watch, 16, 8);
PIN(KrWatcherDef, data, 24, 8);
PIN(KrWatcherDef, destroy, 32, 8);

PIN(KrValueInfo, size, 0, 8);
PIN(KrValueInfo, layout, 8, 32);
PIN(KrValueInfo, device, 40, 8);
PIN(KrValueInfo, constant, 48, 8);
PIN(KrValueInfo, producer, 56, 4);
PIN(KrValueInfo, flags, 60, 4);

PIN(KrNodeInfo, size, 0, 8);
PIN(KrNodeInfo, op, 8, 8);
PIN(KrNodeInfo, args, 16, 8);
PIN(KrNodeInfo, results, 24, 8);
PIN(KrNodeInfo, last_uses, 32, 8);
PIN(KrNodeInfo, num_last_uses, 40, 4);
PIN(KrNodeInfo, reserved, 44, 4);

PIN(KrExpressionInfo, size, 0, 8);
PIN(KrExpressionInfo, a, 8, 16);
PIN(KrExpressionInfo, b, 24, 16);
PIN(KrExpressionInfo, op, 40, 4);
PIN(KrExpressionInfo, reserved, 44, 4);

PIN(KrGraphView, size, 0, 8);
PIN(KrGraphView, inputs, 8, 8);
PIN(KrGraphView, outputs, 16, 8);
PIN(KrGraphView, num_inputs, 24, 4);
PIN(KrGraphView, num_outputs, 28, 4);
PIN(KrGraphView, num_nodes, 32, 4);
PIN(KrGraphView, num_values, 36, 4);
PIN(KrGraphView, num_expressions, 40, 4);
PIN(KrGraphView, reserved, 44, 4);
PIN(KrGraphView, node, 48, 8);
PIN(KrGraphView, value, 56, 8);
PIN(KrGraphView, expression, 64, 8);
PIN(KrGraphView, text, 72, 8);

_Static_assert(sizeof(KrObject) == 16, "KrObject is final");
_Static_assert(sizeof(KrValue) == 16, "KrValue is final");
_Static_assert(sizeof(KrSym) == 16, "KrSym is final");
_Static_assert(sizeof(KrLayout) == 32, "KrLayout is final");
_Static_assert(sizeof(KrLocation) == 24, "KrLocation is final");
_Static_assert(sizeof(KrParam) == 48, "KrParam is final");
// NOLINTEND(bugprone-sizeof-expression)

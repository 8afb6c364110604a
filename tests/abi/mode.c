// The mode "diary", as it would have been written for the first ABI. It writes a line for each call
// from all that the ABI tells a mode, and numbers the tensors that it has seen with attachments.
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "keyrail/keyrail.h"

typedef struct {
  int64_t tensors_seen;
  char text[1024];
} Diary;

static const KrApi* api;
static const KrObjectType* diary_type;

__attribute__((format(printf, 2, 3))) static void note(Diary* diary, const char* format, ...) {
  const size_t length = strlen(diary->text);
  va_list values;
  va_start(values, format);
  (void)vsnprintf(diary->text + length, sizeof(diary->text) - length, format, values);
  va_end(values);
}

static KrError* note_size(Diary* diary, KrSize size) {
  if (!kr_size_is_symbolic(size)) return note(diary, "%ld,", (long)size), NULL;
  const KrSym* symbol = kr_size_symbol(size);
  KrValue text = kr_none();
  KrValue hint = kr_none();
  KrError* error = symbol->table->hint(symbol, &hint);
  if (!error) error = symbol->table->describe(symbol, &text);
  if (!error) note(diary, "%s=%ld,", text.as.chars, (long)hint.as.i);
  api->value_release(&text);
  return error;
}

static KrError* note_tensor(KrObject* instance, KrTensor* tensor) {
  Diary* diary = kr_payload(instance);
  KrValue number = kr_none();
  KrError* error = api->attachment_get(&tensor->object, instance, &number);
  if (!error && number.tag == KR_NONE) {
    number = kr_int(diary->tensors_seen++);
    error = api->attachment_set(&tensor->object, instance, &number);
  }
  note(diary, "t%ld:%s[", (long)number.as.i, tensor->device->label);
  for (int i = 0; !error && i < tensor->layout.ndim; ++i) {
    error = note_size(diary, tensor->layout.shape[i]);
  }
  note(diary, "]");
  return error;
}

static KrError* note_value(KrObject* instance, const KrValue* value) {
  Diary* diary = kr_payload(instance);
  KrError* error = NULL;
  if (value->tag == KR_TENSOR) return note_tensor(instance, value->as.tensor);
  if (value->tag == KR_INT) note(diary, "%ld", (long)value->as.i);
  if (value->tag == KR_FLOAT) note(diary, "%.1f", value->as.f);
  if (value->tag == KR_STRING) note(diary, "'%.*s'", (int)value->count, value->as.chars);
  if (value->tag != KR_LIST && value->tag != KR_SLICE) return NULL;
  note(diary, "(");
  for (uint32_t i = 0; !error && i < value->count; ++i) {
    error = note_value(instance, &value->as.items[i]);
    note(diary, value->tag == KR_LIST ? "," : ":");
  }
  note(diary, ")");
  return error;
}

static KrError* handle(KrCall* call, const KrValue* args, KrValue* results) {
  const KrSchema* schema = call->op->schema;
  Diary* diary = kr_payload(call->instance);
  KrValue policy = kr_none();
  KrError* error = api->attribute_get(call->op, "diary", &policy);
  if (error) return error;
  if (policy.tag == KR_BOOL) return api->error_new(KR_ERROR_VALUE, "forbidden", call->instance);

  note(diary, "%s", call->op->name);
  if (schema->form == KR_FORM_IN_PLACE) note(diary, "<%s>", schema->origin->name);
  if (schema->tags & KR_OP_VIEW) note(diary, "<view of %d>", schema->results[0].alias);
  for (int i = 0; !error && i < call->num_args; ++i) {
    // A schema may gain arguments with defaults, so those are left out unless they are strings.
    const KrParam* param = &schema->args[i];
    if ((param->flags & KR_PARAM_DEFAULT) && (i > 1 || param->type != KR_TYPE_STRING)) continue;
    note(diary, " %s%s=", param->name, param->flags & KR_PARAM_MUTATED ? "!" : "");
    error = note_value(call->instance, &args[i]);
  }
  const KrStorage* written = schema->tags & KR_OP_MUTATES ? args[0].as.tensor->storage : NULL;
  const uint64_t version = written ? written->version : 0;
  if (!error) error = api->call(call->op, args, call->num_args, results);
  if (written) note(diary, " writes=%d", (int)(written->version - version));
  note(diary, " -> ");
  if (!error && call->num_results > 0) error = note_value(call->instance, &results[0]);
  note(diary, "\n");
  return error;
}

// A handler for one operator, which leaves the call to the general one.
static KrError* handle_gelu(KrCall* call, const KrValue* args, KrValue* results) {
  (void)results;
  KrValue inferred = kr_none();
  KrError* error = api->infer(call->op, args, NULL, &inferred);
  if (error) return error;
  note(kr_payload(call->instance), "%ld elements ahead\n", (long)inferred.as.tensor->numel);
  api->value_release(&inferred);
  return api->error_new(KR_ERROR_DECLINED, "it only looks ahead", NULL);
}

static KrError* new_diary(KrCall* call, const KrValue* args, KrValue* results) {
  (void)call, (void)args;
  KrObject* diary = NULL;
  KrError* error = api->object_new(diary_type, sizeof(Diary), &diary);
  if (!error) results[0] = kr_object(diary);
  return error;
}

static KrError* read_diary(KrCall* call, const KrValue* args, KrValue* results) {
  (void)call;
  if (args[0].as.object->type != diary_type) return api->error_new(KR_ERROR_TYPE, "no diary", NULL);
  const Diary* diary = kr_payload(args[0].as.object);
  const KrValue text = kr_string(diary->text, (uint32_t)strlen(diary->text));
  return api->value_copy(&text, &results[0]);
}

static KrError* add_kernel(KrPlugin* plugin, KrRole role, const char* op, KrKernel kernel) {
  const KrKernelDef def = {.size = sizeof(def),
                           .op = op,
                           .target = role == KR_ROLE_MODE ? "diary" : NULL,
                           .role = role,
                           .kernel = kernel};
  return api->kernel_register(plugin, &def, NULL);
}

KrError* keyrail_plugin_init(const KrApi* host, KrPlugin* plugin) {
  api = host;
  const KrObjectType type = {.size = sizeof(type), .name = "diary"};
  const KrKeyDef key = {
      .size = sizeof(key), .name = "diary", .before = "proxy fake", .after = "fake_twins"};
  const KrOpDef services[] = {
      {.size = sizeof(KrOpDef), .schema = "diary::new() -> Object", .tags = KR_OP_SERVICE},
      {.size = sizeof(KrOpDef), .schema = "diary::read(Object d) -> str", .tags = KR_OP_SERVICE}};
  const KrValue forbidden = kr_bool(1);
  KrError* error = kr_plugin_begin(api, plugin, "first_mode");
  if (!error) error = api->object_type_new(&type, &diary_type);
  if (!error) error = api->key_define(plugin, &key);
  for (int i = 0; !error && i < 2; ++i) error = api->op_define(plugin, &services[i], NULL);
  if (!error) error = add_kernel(plugin, KR_ROLE_DECOMPOSITION, "diary::new", new_diary);
  if (!error) error = add_kernel(plugin, KR_ROLE_DECOMPOSITION, "diary::read", read_diary);
  if (!error) error = add_kernel(plugin, KR_ROLE_MODE, NULL, handle);
  if (!error) error = add_kernel(plugin, KR_ROLE_MODE, "gelu", handle_gelu);
  if (!error) error = api->attribute_set(plugin, "tan", "diary", &forbidden, NULL);
  return error;
}

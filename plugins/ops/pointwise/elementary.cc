#include "plugins/ops/common/definition.h"
void keyrail::ops::DefineElementary(const Registrar&) {}

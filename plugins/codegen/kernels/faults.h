// Reporting a bad value to the host, which raises what `Launch::Check` was given at a later wait.

struct Fault {
  global volatile int64_t* slot;  // The ticket of the last launch that failed here, and its value.
  int64_t ticket;
};

Fault MakeFault(global char* slot, int64_t ticket) {
  const Fault fault = {reinterpret_cast<global volatile int64_t*>(slot), ticket};
  return fault;
}

// If threads race, one of their values stays.
void Report(Fault fault, int64_t value) {
  if (fault.slot[0] == fault.ticket) return;
  fault.slot[1] = value;
  fault.slot[0] = fault.ticket;
}

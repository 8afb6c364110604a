// A shared library that has nothing to do with Keyrail.

int not_a_plugin_answer(void) { return 1; }

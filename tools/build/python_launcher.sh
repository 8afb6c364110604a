#!/usr/bin/env bash
# The template for each keyrail_py_binary and keyrail_py_test.
set -eu

runfiles=$0.runfiles
[[ -d $runfiles ]] || runfiles=${RUNFILES_DIR:-$TEST_SRCDIR}
root=$(cd "$runfiles/%workspace%" && pwd)

unset PYTHONHOME
[[ -z ${TEST_TMPDIR:-} ]] || export KEYRAIL_CACHE=$TEST_TMPDIR/keyrail
export PYTHONNOUSERSITE=1 %environment%
cd %working_directory%
exec %python% -P %arguments% "$@"

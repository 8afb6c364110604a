# Shared by tools/format and tools/lint: finds source files and the pinned programs that check them.

root=$(readlink -f "$(dirname "${BASH_SOURCE[0]}")/../..")
lint_environment=$("$root/tools/environment" lint)

# Moves to the repository's root, and sorts the files under the given paths into arrays by language.
find_sources() {
  local paths=() file
  if (($#)); then
    realpath --canonicalize-existing -- "$@" >/dev/null
    mapfile -t paths < <(realpath --relative-to="$root" -- "$@")
  fi
  cd "$root"
  git rev-parse --git-dir >/dev/null
  cc_files=() starlark_files=() python_files=()
  while IFS= read -r -d '' file; do
    [[ -f $file ]] || continue
    case /$file in
      /tests/abi/v*/*) ;; # Released headers, which never change.
      *.c | *.cc | *.h) cc_files+=("$file") ;;
      *.bzl | *.bazel | */WORKSPACE) starlark_files+=("$file") ;;
      *.py | *.pyi) python_files+=("$file") ;;
    esac
  done < <(git ls-files -z --cached --others --exclude-standard -- "${paths[@]}")
}

# Usage: with_files ARRAY PROGRAM [ARGUMENT...]. Does nothing if the array is empty.
with_files() {
  local -n files=$1
  ((${#files[@]} == 0)) || "$lint_environment/bin/$2" "${@:3}" "${files[@]}"
}

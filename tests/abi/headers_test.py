"""Today's headers declare all that the first ABI's did, in the same way."""

import hashlib
import re
from pathlib import Path

import pytest

FROZEN = Path("tests/abi/v1/keyrail")
TODAY = Path("core/include/keyrail")

# Released plugins were compiled against these very bytes. If this fails, restore the copy.
FROZEN_SHA256 = "ae027958a53c3046ed72e25b41adf4cfc636fdcf1c41c412ae21953ccdf364b4"

# Others embed these or keep arrays of them, so they cannot grow even at the end.
FINAL = {"KrLayout", "KrLocation", "KrObject", "KrParam", "KrSym", "KrValue"}


def read(folder):
    return "\n".join(path.read_text() for path in sorted(folder.glob("*.h")))


def statements(tokens):
    """Splits at the semicolons outside braces, and after the bodies of functions."""
    depth, statement = 0, []
    for token in tokens:
        statement.append(token)
        depth += (token == "{") - (token == "}")
        ends_function = token == "}" and statement[0] == "static"
        if depth == 0 and (token == ";" or ends_function):
            yield " ".join(statement)
            statement = []


def declarations(source):
    """Returns the fields of each struct, and the set of everything else that is declared."""
    source = re.sub(r"//.*|\\\n", "", source)
    lines = re.compile(r"^(?:#.*|KR_VALUE_MAKER.*)$", re.MULTILINE)
    tokens = re.compile(r"\w+|\S")
    structs = {}
    others = {" ".join(tokens.findall(line)) for line in lines.findall(source)}
    for statement in statements(tokens.findall(lines.sub("", source))):
        if struct := re.fullmatch(r"(?:typedef )?struct (\w+) \{ (.*) \}.*", statement):
            structs[struct[1]] = list(statements(struct[2].split()))
        elif enum := re.fullmatch(r"enum \{ (.*?)(?: ,)? \} ;", statement):
            others.update(enum[1].split(" , "))
        else:
            others.add(statement)
    return structs, others


def problems(old_source, new_source):
    version = re.compile(r"#define KR_ABI_VERSION (\d+)")
    old = old_structs, old_others = declarations(version.sub("", old_source))
    new = new_structs, new_others = declarations(version.sub("", new_source))
    found = [f"changed or removed: {text}" for text in sorted(old_others - new_others)]
    for name, fields in old_structs.items():
        now = new_structs.get(name, [])
        if (now if name in FINAL else now[: len(fields)]) != fields:
            found.append(f"{name} changed other than by growing at its end, where it may")
    if new != old and int(version.search(new_source)[1]) <= int(version.search(old_source)[1]):
        found.append("the ABI differs, so KR_ABI_VERSION has to go up")
    return found


def test_the_copy_is_as_it_was_released():
    assert hashlib.sha256(read(FROZEN).encode()).hexdigest() == FROZEN_SHA256


def test_todays_headers_are_compatible():
    assert problems(read(FROZEN), read(TODAY)) == []


def edited(old, new, version=2):
    source = read(FROZEN)
    assert old in source
    return source.replace(old, new, 1).replace("ABI_VERSION 1", f"ABI_VERSION {version}")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("uint64_t abi_version;", "uint64_t abi_version; void (*inserted)(void);"),
        ("(*weak_lock)(KrObject* object)", "(*weak_lock)(KrObject* object, int32_t wait)"),
        ("double peak_flops;", "float peak_flops;"),
        ("} KrLayout;", "int64_t more; } KrLayout;"),
        ("KR_ERROR_IO = 17", "KR_ERROR_IO = 20"),
        ("#define KR_MAX_RANK 64", "#define KR_MAX_RANK 32"),
        ("typedef int32_t KrDType;", "typedef int64_t KrDType;"),
        ("return object + 1;", "return object + 2;"),
        ("(kr_int, KR_INT,", "(kr_int, KR_UINT,"),
    ],
)
def test_a_break_is_noticed(old, new):
    assert len(problems(read(FROZEN), edited(old, new))) == 1


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("} KrApi;", "void (*more)(void); } KrApi;"),
        ("KR_ERROR_IO", "KR_ERROR_NEW = 99, KR_ERROR_IO"),
    ],
)
def test_growth_needs_only_a_new_version(old, new):
    assert problems(read(FROZEN), edited(old, new)) == []
    assert len(problems(read(FROZEN), edited(old, new, version=1))) == 1

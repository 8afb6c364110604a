"""Reads what a shared library exports and needs."""

from elftools.elf.elffile import ELFFile


def exports(path):
    with open(path, "rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
        return {
            symbol.name
            for symbol in symbols
            if symbol["st_shndx"] != "SHN_UNDEF" and symbol["st_info"]["bind"] != "STB_LOCAL"
        }


def _dynamic_strings(path, *kinds):
    with open(path, "rb") as file:
        tags = ELFFile(file).get_section_by_name(".dynamic").iter_tags()
        return [getattr(tag, kind) for tag in tags for kind in kinds if hasattr(tag, kind)]


def needed(path):
    return _dynamic_strings(path, "needed")


def search_path(path):
    entries = _dynamic_strings(path, "rpath", "runpath")
    return [folder for entry in entries for folder in entry.split(":")]

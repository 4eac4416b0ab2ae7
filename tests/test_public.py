"""What users rely on is listed in public.txt and in the manual, so that no break goes unseen.

After a change that was meant, `python -m tests.test_public` writes the list again.
"""

import inspect
import io
import pkgutil
import re
from contextlib import redirect_stdout, suppress
from importlib import import_module
from pathlib import Path

import abreast
from abreast import cli
from docs import make_api
from docs.make_api import parameters

LIST = Path(__file__).with_name("public.txt")
REFERENCE = Path(__file__).parent.parent / "docs" / "reference"
PROTOCOLS = ("__enter__", "__iter__", "__len__")


def describe(path, thing):
    if inspect.isfunction(thing):
        yield path + parameters(thing)
    elif inspect.isclass(thing):
        yield from describe_class(path, thing)
    else:
        yield path


def describe_class(path, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("abreast")]
    members = {name: member for base in reversed(ours) for name, member in vars(base).items()}
    if issubclass(cls, Exception):
        yield f"{path}: {', '.join(base.__name__ for base in cls.__bases__)}"
    elif hasattr(cls, "setup_context"):  # An autograd function.
        yield f"{path}.apply{parameters(cls.forward)}"
    else:
        # Users get the top package's objects from the World, and never build one.
        yield path + (parameters(cls.__init__) if ".compat." in path else "")
        for name, member in sorted(members.items()):
            is_public = name in PROTOCOLS or not name.startswith("_")
            if is_public and f"{cls.__name__}.{name}" not in make_api.INTERNAL:
                yield from describe(f"{path}.{name}", member)


def names():
    drop_ins = pkgutil.iter_modules(abreast.compat.__path__, "abreast.compat.")
    for path in ("abreast", "abreast.devices", *(module.name for module in drop_ins)):
        module = import_module(path)
        for name in sorted(getattr(module, "__all__", ())):
            yield from describe(f"{path}.{name}", getattr(module, name))


def help_of(*words):
    with redirect_stdout(io.StringIO()) as text, suppress(SystemExit):
        cli.main([*words, "--help"])
    return text.getvalue()


def flags():
    commands = re.search(r"\{([\w,]+)\}", help_of())[1].split(",")
    for words in ([], *([command] for command in sorted(commands))):
        yield " ".join(["$ abreast", *words])
        for options in sorted(re.findall(r"^  (-\S+(?: \S+)*)", help_of(*words), re.MULTILINE)):
            for flag in re.findall(r"(?:^|, )(--?[\w-]+)", options):
                if flag not in ("-h", "--help"):
                    yield " ".join(["$ abreast", *words, flag])


def variables():
    """Those in both the source and the manual. The others are between abreast's processes."""

    def named_in(paths):
        return {name for path in paths for name in re.findall(r"ABREAST_\w+", path.read_text())}

    source = Path(abreast.__file__).parent
    return sorted(named_in(source.rglob("*.py")) & named_in(REFERENCE.glob("*.md")))


def listing():
    return "".join(f"{line}\n" for line in (*names(), *flags(), *variables()))


def test_names_signatures_and_flags_are_as_listed():
    assert listing() == LIST.read_text(), "if that was meant, run `python -m tests.test_public`"


def test_the_api_page_is_what_the_docstrings_say():
    assert make_api.PAGE.read_text() == make_api.page(), "run `make docs`"


def test_the_manual_has_every_command_and_option():
    page = (REFERENCE / "commands.md").read_text()
    sections = dict(re.findall(r"(?ms)^## `(.+?)`\n(.*?)(?=^## )", page), abreast=page)

    for line in flags():
        command, _, option = line[2:].partition(" -")
        assert f"`-{option}" in sections[command] if option else command in sections


if __name__ == "__main__":
    LIST.write_text(listing())

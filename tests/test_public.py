"""What users rely on is listed in public.txt and docs/reference.md, so that no break goes unseen.

After a change that was meant, `python tests/test_public.py` writes the list again.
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

LIST = Path(__file__).with_name("public.txt")
REFERENCE = Path(__file__).parent.parent / "docs" / "reference.md"
PROTOCOLS = ("__enter__", "__iter__", "__len__")
FOR_OTHER_LAYERS = (
    "abreast.Loader.read_for_map",
    "abreast.Loader.state_beside",
    "abreast.ShardedStream.describe",
    "abreast.ShardedStream.name",
    "abreast.ShardedStream.parts",
)


def parameters(function):
    """Return a signature without `self` and annotations, whose text differs between Pythons."""
    found = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in found if p.name not in ("self", "ctx")]
    return str(inspect.Signature(bare))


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
            if is_public and f"{path}.{name}" not in FOR_OTHER_LAYERS:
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
    return sorted(named_in(source.rglob("*.py")) & named_in(REFERENCE.parent.glob("*.md")))


def listing():
    return "".join(f"{line}\n" for line in (*names(), *flags(), *variables()))


def test_names_signatures_and_flags_are_as_listed():
    assert listing() == LIST.read_text(), "if that was meant, run `python tests/test_public.py`"


def entry(line):
    """Return the heading under which the reference must have a line of the list, and its text."""
    if line.startswith("$"):
        command = re.sub(" -.*", "", line[2:])
        return ("Commands" if command == "abreast" else f"`{command}`"), line.split()[-1]
    if line.startswith("ABREAST_"):
        return "Variables", line
    path, rest = re.fullmatch(r"([\w.]+)(\(.*\))?(?:: .*)?", line).groups("")
    if drop_in := re.match(r"(abreast\.compat\.\w+)\.(\w+)", path):
        return f"`{drop_in[1]}`", drop_in[2]  # The signatures are the originals'.
    if member := re.fullmatch(r"abreast\.([A-Z]\w+)\.(\w+)", path):
        text = member[2] if member[2] in PROTOCOLS else f"{member[2]}{rest}"
        return f"`{member[1]}`", text
    module, name = re.fullmatch(r"(abreast(?:\.devices)?)\.(.+)", path).groups()
    return f"`{module}`", name + rest


def test_the_reference_has_every_name_with_its_signature():
    sections = dict(re.findall(r"^#+ (.+)\n((?:(?!#).*\n)*)", REFERENCE.read_text(), re.MULTILINE))

    def has(heading, text):
        whole = rf"(?<![\w-]){re.escape(text)}(?![\w-])"
        spans = re.findall(r"`[^`]+`", heading + sections.get(heading, ""))
        return heading in sections and any(re.search(whole, span) for span in spans)

    missing = [entry(line) for line in listing().splitlines() if not has(*entry(line))]
    assert not missing, "\n".join(f"under {heading}, add `{text}`" for heading, text in missing)


if __name__ == "__main__":
    LIST.write_text(listing())

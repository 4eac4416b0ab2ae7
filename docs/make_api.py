"""Write reference/api.md from the docstrings. `make docs` runs this, and a test checks it."""

import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parent / "reference" / "api.md"
MODULES = ("abreast", "abreast.devices")
INTRODUCTION = """\
# API

<!-- `make docs` writes this page from the docstrings. -->

These are all the public names, apart from the [drop-ins](drop-ins.md). Anything else may change."""
INTERNAL = {"Loader.draft_state", "Loader.read_for_map", "Loader.state_beside", "Meter.own_sums"}
INTERNAL |= {"ShardedStream.describe", "ShardedStream.name", "ShardedStream.parts"}
BUILT_BY_USERS = ("ShardedStream",)


def parameters(function: Any) -> str:
    """Return a signature without `self` and annotations, whose text differs between Pythons."""
    found = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in found if p.name not in ("self", "ctx")]
    return str(inspect.Signature(bare))


def text_of(path: str, thing: Any) -> str:
    """Return a docstring as Markdown, with its arguments as a list."""
    if not (docstring := thing.__doc__):
        raise SystemExit(f"{path} is public, and has no docstring.")
    text = re.sub(r"\n {8}", " ", inspect.cleandoc(docstring)).replace("Args:\n", "")
    text = re.sub(r"(?m)^ {4}(\w+): ", r"- `\1`: ", text)
    return re.sub(r"(?s)(>>> .*?)(\n\n|\Z)", r"```pycon\n\1\n```\2", text)


def entry(path: str, thing: Any, name: str) -> str:
    """A name that one line explains is an item of a list. Any other has a heading."""
    function = getattr(thing, "forward", thing)  # An autograd function has its signature there.
    call = parameters(function) if inspect.isfunction(function) else ""
    name, text = name + ".apply" * (function is not thing), text_of(path, thing)
    if "\n\n" not in text:
        return f"- `{name}{call}`: {' '.join(text.split())}"
    return f"\n### `{name}`\n\n`{name}{call}`\n\n{text}\n"


def entries(owner: str, things: dict[str, Any]) -> list[str]:
    found = [entry(f"{owner}.{name}", thing, name) for name, thing in things.items()]
    return sorted(found, key=lambda text: text.startswith("\n"))


def sections(path: str) -> Iterator[str]:
    module = import_module(path)
    things = {name: getattr(module, name) for name in module.__all__}
    things = {name: x for name, x in things.items() if inspect.isclass(x) or inspect.isroutine(x)}
    classes = {
        name: thing
        for name, thing in things.items()
        if inspect.isclass(thing) and not (issubclass(thing, Exception) or hasattr(thing, "apply"))
    }
    yield f"\n## `{path}`\n"
    yield from entries(path, {name: x for name, x in things.items() if name not in classes})
    for name, cls in classes.items():
        call = f"`{name}{parameters(cls.__init__)}`\n\n" if name in BUILT_BY_USERS else ""
        yield f"\n## `{name}`\n\n{call}{text_of(name, cls)}\n"
        public = (m for m in vars(cls) if m[0] != "_" and f"{name}.{m}" not in INTERNAL)
        yield from entries(name, {member: getattr(cls, member) for member in public})


def page() -> str:
    parts = [INTRODUCTION, *(part for module in MODULES for part in sections(module))]
    return re.sub(r"\n{3,}", "\n\n", "\n".join(parts)).rstrip() + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())

"""Hash the user's functions, and find the variables that they set from the clock or the like.

Everything starts from the loaded code object, because the source file may have been edited since it
was imported, or may not exist. The file's syntax tree is used only if it compiles to the same
bytecode.
"""

from __future__ import annotations

import ast
import collections
import dataclasses
import dis
import functools
import importlib.util
import inspect
import linecache
import sys
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

from benchmarl.python_state.bytecode import iter_nested_code, list_instructions
from benchmarl.storage.fingerprint_record import Digest, hash_texts

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx", "simple"}
# The results of these calls are *volatile*: they differ in every process without any edit.
_VOLATILE_CALLS = {
    *("time", "time_ns", "monotonic", "perf_counter", "process_time", "now", "utcnow", "today"),
    *("mkdtemp", "mkstemp", "mktemp", "TemporaryDirectory", "NamedTemporaryFile"),
    *("uuid1", "uuid4", "getpid", "gethostname", "getcwd", "cwd", "cpu_count"),
}
_GENERATORS = {"default_rng", "RandomState", "Random"}  # These are volatile without a seed.
_CONVERSIONS = {"str", "int", "Path", "join"}  # These are volatile if an argument is.


def digest_code(code: CodeType) -> Digest:
    """Hash a function's body, ignoring comments, docstrings, annotations and layout."""
    literal = _hash_bytecode(code)
    source = _read_source(code.co_filename)
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    return Digest(source.trees.get((code.co_name, literal), f"{literal}@{version}"), literal)


def digest_file(file: str) -> Digest:
    """Hash a whole Python file, ignoring comments, docstrings, annotations and layout."""
    return Digest.combine(_read_source(file).file_hash)


def is_compiled_from(code: CodeType, content: bytes) -> bool:
    """Return whether a source file with this content defines `code`. A lambda always passes."""
    try:
        trees = _parse(importlib.util.decode_source(content)).trees
    except (SyntaxError, UnicodeDecodeError):
        return False
    return code.co_name == "<lambda>" or (code.co_name, _hash_bytecode(code)) in trees


def is_volatile(file: str, name: str) -> bool:
    """Return whether `file` sets the variable `name` from the clock, a process id or the like.

    `name` is a global variable, or an attribute with its class or variable, such as `Timer.start`
    or `args.start`.
    """
    return name in _read_source(file).volatile


def forget_edited_sources() -> None:
    """Clear the cache of source files, which may have been edited and reloaded."""
    _read_source.cache_clear()


def find_computed_attributes(code: CodeType) -> Iterator[str]:
    """Yield the attributes that `code` assigns, except to literals or arguments in `__init__`."""
    for inner in iter_nested_code(code):
        instructions = list_instructions(inner)
        variables = {each.argval for each in instructions if each.opname == "STORE_FAST"}
        for i, each in enumerate(instructions):
            if each.opname == "STORE_ATTR":
                value, target = instructions[i - 2 : i]
                is_argument = value.opname.startswith("LOAD_FAST") and value.argval not in variables
                is_given = is_argument or value.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
                if inner.co_name != "__init__" or not is_given or target.is_jump_target:
                    yield each.argval


@functools.lru_cache(maxsize=4096)
def _hash_bytecode(code: CodeType) -> str:
    """Hash the signature, instructions and constants of `code`, but not its line numbers."""
    instructions = list_instructions(code)

    def position(offset: int) -> str:
        """Return the index of the instruction at `offset`, not counting ignored instructions."""
        return str(sum(each.offset < offset for each in instructions))

    flags = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    n_arguments = code.co_argcount + code.co_kwonlyargcount
    texts = [repr((code.co_argcount, code.co_varnames[:n_arguments], flags))]
    for each in instructions:
        is_jump = each.opcode in dis.hasjrel or each.opcode in dis.hasjabs
        argument = code.co_consts[each.arg or 0] if each.opcode in dis.hasconst else each.argval
        texts.append(each.opname.replace("LOAD_METHOD", "LOAD_ATTR"))
        texts.append(position(each.argval) if is_jump else _describe_constant(argument))
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        texts += map(position, (entry.start, entry.end, entry.target))
    return hash_texts(texts)


def _describe_constant(value: Any) -> str:
    """Return a text for a constant that is the same in every process."""
    if isinstance(value, CodeType):
        return _hash_bytecode(value)
    if isinstance(value, tuple | frozenset):
        items = list(map(_describe_constant, value))
        return repr(items if isinstance(value, tuple) else sorted(items))
    return repr(value)


@dataclasses.dataclass
class _SourceFile:
    """What is known about one source file.

    Attributes:
        file_hash: The hash of the file's syntax tree.
        trees: The hash of each function's syntax tree, by its name and the hash of its bytecode.
        volatile: The variables that the file sets from the clock or the like.
    """

    file_hash: str = ""
    trees: dict[tuple[str, str], str] = dataclasses.field(default_factory=dict)
    volatile: set[str] = dataclasses.field(default_factory=set)


@functools.cache
def _read_source(file: str) -> _SourceFile:
    linecache.checkcache(file)
    return _parse("".join(linecache.getlines(file)))


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> _SourceFile:
    """Analyze the text of a source file. A file that does not compile is hashed as text."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
            module = compile(tree, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return _SourceFile(hash_texts([text]))
    nodes: dict[tuple[str, int], list[Any]] = {}
    for node in ast.walk(tree):
        if isinstance(node, _FUNCTIONS):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            nodes.setdefault((getattr(node, "name", "<lambda>"), first), []).append(node)
    source = _SourceFile(hash_texts([_dump(tree)]), volatile=_find_volatile(tree))
    for code in iter_nested_code(module):
        found = nodes.get((code.co_name, code.co_firstlineno), [])
        if len(found) == 1:  # Two lambdas on one line are identified by their bytecode only.
            source.trees.setdefault((code.co_name, _hash_bytecode(code)), _hash_function(found[0]))
    return source


def _hash_function(node: Any) -> str:
    """Hash a function's arguments and body.

    Defaults and decorators are hashed by value elsewhere.
    """
    names = [_dump(getattr(node.args, field)) for field in ("args", "vararg", "kwonlyargs")]
    return hash_texts(
        [*names, _dump(node.args.posonlyargs), _dump(node.args.kwarg), _dump(node.body)]
    )


def _dump(node: Any) -> str:
    """Serialize a syntax tree.

    Unlike `ast.dump`, this gives the same text in every Python version.
    """
    if isinstance(node, list):
        return f"[{','.join(_dump(item) for item in node if not _has_no_effect(item))}]"
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.AnnAssign) and node.value is not None:
        return _dump(ast.Assign([node.target], node.value))
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = ((k, v) for k, v in ast.iter_fields(node) if k not in _IGNORED_FIELDS)
    inside = ",".join(f"{key}={_dump(value)}" for key, value in fields if value not in (None, []))
    return f"{type(node).__name__}({inside})"


def _has_no_effect(node: Any) -> bool:
    """Return whether a statement is a docstring, a bare literal or `pass`."""
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_text or isinstance(node, ast.Pass)


def _find_volatile(tree: ast.Module) -> set[str]:
    """Return the globals and attributes that a module assigns from `_VOLATILE_CALLS`."""
    names: set[str] = set()
    constructors = collections.defaultdict[str, set[str]](set)  # From `timer = Timer()`.

    def is_volatile(node: Any) -> bool:
        match node:
            case ast.Name(id=name):
                return name in names
            case ast.Call(func=function, args=arguments, keywords=keywords):
                name = _get_last_name(function)
                return (
                    name in _VOLATILE_CALLS
                    or (name == "strftime" and len(arguments) == 1)
                    or (name in _GENERATORS and not arguments and not keywords)
                    or (name in _CONVERSIONS and any(map(is_volatile, arguments)))
                    or is_volatile(function)
                )
            case ast.Attribute(value=inner) | ast.FormattedValue(value=inner):
                return is_volatile(inner)
            case ast.BinOp(left=left, right=right):
                return is_volatile(left) or is_volatile(right)
            case ast.JoinedStr(values=parts):
                return any(map(is_volatile, parts))
        return False

    def name_owners(node: ast.expr, cls: str) -> set[str]:
        """Return the names by which the object of an attribute assignment may be known."""
        name = _get_last_name(node.func if isinstance(node, ast.Call) else node)
        return (
            {cls} if name in ("self", "cls", "type", "__class__") else {name, *constructors[name]}
        )

    def visit(node: ast.AST, cls: str, is_local: bool) -> None:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if not is_volatile(node.value):
                    if isinstance(node.value, ast.Call):
                        constructors[_get_last_name(target)].add(_get_last_name(node.value.func))
                elif isinstance(target, ast.Attribute):
                    names.update(f"{o}.{target.attr}" for o in name_owners(target.value, cls))
                elif isinstance(target, ast.Name) and not is_local:
                    names.add(f"{cls}.{target.id}" if cls else target.id)
        if isinstance(node, ast.ClassDef):
            cls, is_local = node.name, False
        for child in ast.iter_child_nodes(node):
            visit(child, cls, is_local or isinstance(node, _FUNCTIONS))

    visit(tree, "", False)
    return names


def _get_last_name(node: ast.expr) -> str:
    """Return `c` for the expression `a.b.c`, and an empty string if it does not end in a name."""
    return getattr(node, "attr", None) or getattr(node, "id", "")

"""A function that is parsed alone has the tree and line numbers that it has in its file."""

import ast
from pathlib import Path
from types import CodeType

from benchmarl.compilation.trace.if_conversion import parse_function

SOURCE = '''\
def first(x): return [y for y in x]
class A:
    @decorate(
        lambda: 1,
    )
    def method(self, x=(
1)):
        text = """
at the margin"""
# A comment at the margin.
        def method():
            nonlocal text
        if x:
            return \\
    2

    def other(self):
        pass
if A:
\tdef first():
\t\tpass
'''


def list_code(code):
    nested = (each for each in code.co_consts if isinstance(each, CodeType))
    return [code, *(each for child in nested for each in list_code(child))]


def test_each_function_is_parsed_as_in_its_file():
    path = Path("functions.py").absolute()
    path.write_text(SOURCE)
    parsed = filter(None, map(parse_function, list_code(compile(SOURCE, str(path), "exec"))))
    expected = [node for node in ast.walk(ast.parse(SOURCE)) if isinstance(node, ast.FunctionDef)]
    assert len(expected) == 5
    assert sorted(ast.dump(node, include_attributes=True) for node in parsed) == sorted(
        ast.dump(node, include_attributes=True) for node in expected
    )


def test_a_function_without_source_is_not_parsed():
    assert not any(map(parse_function, list_code(compile(SOURCE, "<none>", "exec"))))

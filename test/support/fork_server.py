"""Imports the heavy libraries once, and then forks a process for each command that it reads.

It imports nothing of this package, so each child starts without any state of ours.
"""

import gc
import importlib.machinery
import json
import os
import runpy
import sys
import types

LIBRARIES = ["torch._dynamo", "torchrl.envs", "torchrl.objectives", "vmas", "hydra"]


def serve():
    """Answer each request with its child's process id and exit code. Only a child returns."""
    for line in sys.stdin:
        child = os.fork()
        if child == 0:
            return json.loads(line)
        print(child, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


def run_like_the_interpreter(request):
    """Run the request's script, `-m` module or `-c` code as the `python` command would."""
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    for descriptor, path in enumerate([os.devnull, *request["outputs"]]):
        os.dup2(os.open(path, os.O_RDWR), descriptor)
    sys.modules["torch"].seed()  # A new process would not share these with its siblings.
    sys.modules["numpy"].random.seed()
    first, *rest = request["arguments"]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if first == "-m":
        sys.path[0], sys.argv = os.getcwd(), rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.path[0], sys.argv = "", ["-c", *rest[1:]]
        exec(rest[0], vars(main))
    else:
        main.__file__ = os.path.abspath(first)
        main.__loader__ = importlib.machinery.SourceFileLoader("__main__", main.__file__)
        sys.path[0], sys.argv = os.path.dirname(main.__file__), [first, *rest]
        with open(first, "rb") as file:
            code = compile(file.read(), main.__file__, "exec")
        exec(code, vars(main))


if __name__ == "__main__":
    gc.disable()
    for library in LIBRARIES:
        importlib.import_module(library)
    gc.freeze()
    gc.enable()
    run_like_the_interpreter(serve())

"""Allocates in many ways, and prints Python's own account of the stack at each."""
import asyncio
import ctypes
import gc
import json
import mmap
import os
import sys
import threading
import traceback
import types

SIZE = 8 << 20
native = ctypes.CDLL(sys.argv[1])
kept = []


def qualified(code):
    if hasattr(code, "co_qualname"):
        return code.co_qualname
    functions = [f for f in gc.get_referrers(code) if isinstance(f, types.FunctionType) and f.__code__ is code]
    from_source = functions and code.co_name.isidentifier() and os.path.exists(code.co_filename)
    return functions[0].__qualname__ if from_source else code.co_name


def expect(case, skip=0, limit=None, kind="alloc_space", **natives):
    """natives gives the number of Python frames below each C function."""
    frames = [f"{qualified(f.f_code)} {f.f_code.co_filename}:{line}" for f, line in traceback.walk_stack(sys._getframe(1))]
    print(json.dumps({"Case": case, "Kind": kind, "Frames": frames[skip:limit], "Cut": bool(limit), "Natives": natives}), flush=True)
    return SIZE


def decorated(function):
    return function


class Outer:
    """A docstring that looks like code:
class Wrong:
    """

    class Inner:
        def __init__(self, last):
            if last:
                self.data = bytes(expect("constructor"))

        @decorated
        def method(self):
            def nested():
                kept.append(
                    bytes(expect("nested function"))
                )

            nested()

        @property
        def value(self):
            return bytes(expect("property"))


def generator():
    yield bytes(expect("generator"))
    yield bytes(expect("resumed generator"))


def delegate():
    yield from generator()


async def coroutine():
    await asyncio.sleep(0)
    kept.append(bytes(expect("coroutine")))


async def awaiter():
    await coroutine()


def without_gil(case):
    native.allocate_in_c(expect(case, allocate_in_c=0))


@ctypes.CFUNCTYPE(None)
def callback():
    kept.append(bytes(expect("callback", call_back=1)))


@ctypes.CFUNCTYPE(None)
def foreign_callback():
    kept.append(bytes(expect("callback on a thread of C", call_back=1)))


def worker():
    kept.append(bytes(expect("thread")))
    without_gil("thread without the GIL")


def recurse(depth):
    return recurse(depth - 1) if depth else bytes(expect("recursion"))


def bottomless(depth):
    return bottomless(depth - 1) if depth else bytes(expect("chain that is cut", limit=150))


def größe():
    kept.append(bytes(expect("Latin-1 name")))


def 大小():
    kept.append(bytes(expect("wide name")))


def reuse_addresses():
    """Each code object is freed, and the next takes its address, as do its names and its table."""
    for i in range(12):
        name, file, blank = [(f"made_{i:02}", "<made>", 0), ("made", f"<made {i:02} 🐍>", 0), ("made", "<made>", i)][i // 4]
        scope = {"expect": expect}
        exec(compile(f"def {name}():\n pass" + "\n" * (blank + 1) + " return bytes(expect('freed code'))", file, "exec"), scope)
        kept.append(scope.pop(name)())


def long_function():
    source = "def long(x):\n" + " x = x + 1 if x else x - 1\n" * 1500 + " return bytes(expect('long function'))"
    exec(compile(source, "<long>", "exec"), globals())
    kept.append(long(0))


def with_bad_pointer(bad):
    code = with_bad_pointer.__code__
    name = getattr(code, "co_qualname", code.co_name)
    words = (ctypes.c_size_t * 20).from_address(id(code))
    at = max(i for i, word in enumerate(words) if word == id(name))
    size = expect("bad pointer", skip=1)
    words[at] = bad
    kept.append(bytes(size))
    words[at] = id(name)


def bad_pointers():
    unreadable = mmap.mmap(-1, 4096)
    address = ctypes.addressof(ctypes.c_char.from_buffer(unreadable))
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), 4096, 0)
    with_bad_pointer(address)
    with_bad_pointer(1 << 63)
    with_bad_pointer(8)


def small_objects():
    kept.append(list(map(float, range(expect("small objects", kind="resident_space") // 8))))


def await_recipe():
    """A descendant of the command gets it a moment after it starts."""
    if "liballocprof" in os.environ.get("LD_PRELOAD", ""):
        first_instruction = ctypes.c_uint8.in_dll(ctypes.CDLL(None), "allocprof_recipe")
        for _ in range(3000):
            if not first_instruction.value:
                native.usleep(10_000)


def main():
    await_recipe()
    print("ready", flush=True)
    sys.stdin.readline()
    for i in range(100):  # until the interpreter has specialised the call
        inner = Outer.Inner(i == 99)
    inner.method()
    kept.append(inner.value)
    kept.extend(delegate())
    asyncio.run(awaiter())
    sorted([0], key=lambda _: bytes(expect("call from a builtin")))
    without_gil("without the GIL")
    native.call_back(callback)
    native.call_back_on_thread(foreign_callback)
    thread = threading.Thread(target=worker)
    thread.start()
    thread.join()
    kept.append(recurse(100))
    kept.append(bottomless(600))
    größe()
    大小()
    reuse_addresses()
    long_function()
    bad_pointers()
    if os.fork() == 0:
        native.usleep(200_000)  # uprobes reach a child a little after it starts
        kept.append(bytes(expect("child that exits at once")))
        os._exit(0)
    os.wait()
    small_objects()
    print("done", flush=True)
    sys.stdin.readline()
    os._exit(0)  # with the small objects still resident


main()

"""Confining a process without namespaces: Landlock for files, and seccomp for the network and other processes.

The harness loads this, so it imports nothing of pawl. Run as a script, it finds out whether this machine can do it.

The filter hands a system call that starts a process, or that sends a signal, to the harness's other half. That is how
processes are capped: `RLIMIT_NPROC` counts all of a user's, and does not bind root.
"""

import ctypes
import errno
import fcntl
import os
import struct
import sys
from collections.abc import Mapping, Sequence

Calls = Mapping[str, tuple[int, int | None]]
"""Each system call's number on x86-64 and on Arm, which lacks the older forms."""

_LIBC = ctypes.CDLL(None, use_errno=True)
_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_CALLS: Calls = {
    **{"seccomp": (317, 277), "clone": (56, 220), "fork": (57, None), "vfork": (58, None)},
    **{"open": (2, None), "openat": (257, 56), "ioctl": (16, 29), "fcntl": (72, 25)},
    **{"prlimit": (302, 261), "socketpair": (53, 199), "fallocate": (285, 47)},
}
_SIGNALS = {"kill": (62, 129), "tkill": (200, 130), "tgkill": (234, 131), "queue": (129, 138), "tgqueue": (297, 240)}
_KERNEL = {
    **{"add_key": (248, 217), "request_key": (249, 218), "keyctl": (250, 219), "bpf": (321, 280)},
    **{"perf_event_open": (298, 241), "userfaultfd": (323, 282), "unshare": (272, 97), "setns": (308, 268)},
    **{"ptrace": (101, 117), "syslog": (103, 116)},
}
_OUTSIDE = {
    **{"socket": (41, 198), "connect": (42, 203), "bind": (49, 200), "truncate": (76, 45)},
    **{"inotify_add_watch": (254, 27), "fanotify_init": (300, 262), "setpriority": (141, 140), "ioprio_set": (251, 30)},
    **{"sched_setparam": (142, 118), "sched_setscheduler": (144, 119), "sched_setaffinity": (203, 122)},
    **{"sched_setattr": (314, 274), "mq_open": (240, 180), "mq_unlink": (241, 181)},
    **{"shmget": (29, 194), "shmat": (30, 196), "shmctl": (31, 195), "semget": (64, 190), "semop": (65, 193)},
    **{"semctl": (66, 191), "semtimedop": (220, 192), "msgget": (68, 186), "msgsnd": (69, 189), "msgrcv": (70, 188)},
    **{"msgctl": (71, 187), "getxattr": (191, 8), "lgetxattr": (192, 9)},
}
_METADATA: Calls = {
    **{"chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53), "chown": (92, None), "fchown": (93, 55)},
    **{"lchown": (94, None), "fchownat": (260, 54), "utime": (132, None), "utimes": (235, None)},
    **{"futimesat": (261, None), "utimensat": (280, 88), "setxattr": (188, 5), "lsetxattr": (189, 6)},
    **{"fsetxattr": (190, 7), "removexattr": (197, 14), "lremovexattr": (198, 15), "fremovexattr": (199, 16)},
}
"""Landlock does not cover these. They do nothing and succeed, so that `shutil.copy` works."""
_FIRST_RECENT_CALL = 424
"""From here on, calls such as `clone3` and `io_uring_setup` seem not to exist, and libraries use the older ones."""

_ALLOW, _NOTIFY, _ERRNO, _KILL = 0x7FFF0000, 0x7FC00000, 0x00050000, 0x80000000
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_CLONE_THREAD, _ALL_BITS = 0x10000, 0xFFFFFFFF
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_THREADS_PER_PROCESS = 16

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_FOLDER = 1, 2, 4, 8
_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")

Instruction = tuple[int, int, int, int]


def restrict_files(readable: Sequence[str], home: str) -> None:
    """From now on, this process and its children can read `readable`, write in `home`, and open nothing else."""
    _forbid_new_privileges()
    version = _call(444, None, 0, 1)
    everything = (1 << {1: 13, 2: 14}.get(version, 15)) - 1  # each version can govern more
    ruleset = _call(444, struct.pack("Q", everything), 8, 0)
    rights = dict.fromkeys(readable, _EXECUTE | _READ_FILE | _READ_FOLDER)
    rights |= dict.fromkeys(_DEVICES, _READ_FILE | _WRITE_FILE) | {home: everything}
    for path, allowed in rights.items():
        if os.path.exists(path):  # noqa: PTH110 (pathlib takes long to import)
            place = os.open(path, os.O_PATH)
            allowed &= everything if os.path.isdir(path) else ~_READ_FOLDER  # noqa: PTH112
            _call(445, ruleset, 1, struct.pack("=Qi", allowed, place), 0)
            os.close(place)
    _call(446, ruleset, 0)
    os.close(ruleset)
    if _LIBC.capset(struct.pack("Ii", 0x20080522, 0), bytes(24)):  # root keeps its files' owner, and no other power
        raise OSError(ctypes.get_errno(), "capabilities cannot be dropped")


def restrict_calls(is_isolated: bool) -> int | None:
    """Returns the descriptor for a `Supervisor`. If the kernel gives none, no process can be started at all.

    `is_isolated` says that namespaces already keep the network, the files and other processes away.
    """
    _forbid_new_privileges()
    try:
        return _install(_filter(is_isolated, _NOTIFY), flags=8)
    except OSError:  # as where a container's runtime already listens
        _install(_filter(is_isolated, _ERRNO | errno.EPERM), flags=0)
        return None


class Supervisor:
    """It answers for the system calls that the filter holds back."""

    def __init__(self, listener: int, max_processes: int) -> None:
        self._listener = listener
        self._left = {"processes": max_processes, "threads": _THREADS_PER_PROCESS * max(max_processes, 4)}

    def answer(self) -> None:
        try:
            request = fcntl.ioctl(self._listener, _RECEIVE, bytes(80))
            request_id, _, _, number, _, _, argument = struct.unpack_from("QIIiIQQ", request)
            refusal = self._refusal(number, argument)
            fcntl.ioctl(self._listener, _SEND, struct.pack("QqiI", request_id, 0, -refusal, 0 if refusal else 1))
        except OSError:  # the caller has ended since
            pass

    def _refusal(self, number: int, argument: int) -> int:
        if number in _numbers(_SIGNALS):
            return 0 if _is_a_descendant(ctypes.c_int(argument).value) else errno.EPERM
        kind = "threads" if number == _number("clone") and argument & _CLONE_THREAD else "processes"
        self._left[kind] -= 1
        return errno.EAGAIN if self._left[kind] < 0 else 0


def _is_a_descendant(pid: int) -> bool:
    import psutil

    try:
        return pid > 0 and any(parent.pid == os.getpid() for parent in psutil.Process(pid).parents())
    except psutil.Error:
        return False


def _filter(is_isolated: bool, supervised: int) -> list[Instruction]:
    """A program in classic BPF. Each rule leaves the call's number loaded for the next."""
    deny, absent = _ERRNO | errno.EPERM, _ERRNO | errno.ENOSYS
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _architecture()[1]), (_RETURN, 0, 0, _KILL), (_LOAD, 0, 0, 0)]
    program += [(_IF_AT_LEAST, 0, 1, _FIRST_RECENT_CALL), (_RETURN, 0, 0, absent)]
    if supervised != _NOTIFY:
        program += _by_argument("clone", 0, _CLONE_THREAD, [_CLONE_THREAD], _ALLOW, supervised)
    starts = {name: _CALLS[name] for name in ("clone", "fork", "vfork")}
    outcomes: list[tuple[Calls, int]] = [(starts, supervised), (_KERNEL, deny)]
    if not is_isolated:
        outcomes += [(_SIGNALS, supervised), (_OUTSIDE, deny), (_METADATA, _ERRNO)]
        outcomes.append(({"fallocate": _CALLS["fallocate"]}, _ERRNO | errno.EOPNOTSUPP))
        truncating = os.O_TRUNC | os.O_ACCMODE, [os.O_TRUNC, os.O_TRUNC | os.O_ACCMODE], deny, _ALLOW
        program += _by_argument("open", 1, *truncating) + _by_argument("openat", 2, *truncating)
        program += _by_argument("ioctl", 1, ~0xFF & _ALL_BITS, [0x5400], _ALLOW, _ERRNO | errno.ENOTTY)  # terminals'
        program += _by_argument("fcntl", 1, _ALL_BITS, [8, 15], deny, _ALLOW)  # these have signals sent to an owner
        program += _by_argument("prlimit", 0, _ALL_BITS, [0], _ALLOW, deny)  # its own limits
        program += _by_argument("socketpair", 1, 0xF, [1], _ALLOW, deny)  # a stream, which asyncio needs
    for calls, outcome in outcomes:
        for number in _numbers(calls):
            program += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, outcome)]
    return [*program, (_RETURN, 0, 0, _ALLOW)]


def _by_argument(call: str, index: int, mask: int, values: list[int], matched: int, other: int) -> list[Instruction]:
    number = _number(call)
    if number is None:
        return []
    tests = [(_IF_EQUAL, len(values) - place, 0, value) for place, value in enumerate(values)]
    body = [(_LOAD, 0, 0, 16 + 8 * index), (_AND, 0, 0, mask), *tests, (_RETURN, 0, 0, other), (_RETURN, 0, 0, matched)]
    return [(_IF_EQUAL, 0, len(body), number), *body]


def _install(program: list[Instruction], flags: int) -> int:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    return _call(_number("seccomp") or 0, 1, flags, struct.pack("HP", len(program), ctypes.addressof(code)))


def _forbid_new_privileges() -> None:
    _LIBC.prctl(*map(ctypes.c_ulong, (38, 1, 0, 0, 0)))


def _architecture() -> tuple[int, int]:
    found = _ARCHITECTURES.get(os.uname().machine)
    if found is None or struct.calcsize("P") != 8:
        raise OSError(errno.ENOSYS, f"pawl has no filter for {os.uname().machine}")
    return found


def _number(call: str) -> int | None:
    return _CALLS[call][_architecture()[0]]


def _numbers(calls: Calls) -> list[int]:
    return [number for both in calls.values() if (number := both[_architecture()[0]]) is not None]


def _call(number: int, *arguments: int | bytes | None) -> int:
    words = [ctypes.c_long(value) if isinstance(value, int) else value for value in (number, *arguments)]
    result = _LIBC.syscall(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


if __name__ == "__main__":
    try:
        restrict_files([], "/nonexistent")
        restrict_calls(is_isolated=False)
    except OSError as error:
        sys.exit(error.strerror)

"""All that a library asks of its operating system, beyond standard C."""

from abc import ABC, abstractmethod

from tensmith.backends.cpu.language import WORD, Register, Variable
from tensmith.backends.cpu.library.module import Record, Routine, words
from tensmith.graph.dtypes import BOOL, UINT8

_SEEK_END = 2


class System(ABC):
    errno: str  # The function that gives its address.
    yield_function: str
    process_function: str

    @abstractmethod
    def triple(self, architecture: str) -> str: ...

    @abstractmethod
    def file_size(self, f: Routine, file: Register) -> Register:
        """Of a `FILE`."""

    @abstractmethod
    def map(self, f: Routine, file: Register, size: int) -> Register:
        """0 if it fails."""

    @abstractmethod
    def unmap(self, f: Routine, address: Register, size: int) -> None: ...

    @abstractmethod
    def cores(self, f: Routine) -> Register: ...

    @abstractmethod
    def random_word(self, f: Routine) -> Register: ...

    @abstractmethod
    def start_thread(self, f: Routine, function: Register, argument: Register) -> Register:
        """0 if it fails."""

    @abstractmethod
    def join(self, f: Routine, thread: Register) -> None: ...

    @abstractmethod
    def new_semaphore(self, f: Routine) -> Register:
        """It counts from 0. The result is 0 if there is no memory."""

    @abstractmethod
    def wait(self, f: Routine, semaphore: Register) -> None: ...

    @abstractmethod
    def post(self, f: Routine, semaphore: Register) -> None: ...

    @abstractmethod
    def free_semaphore(self, f: Routine, semaphore: Register) -> None: ...

    def prefer_huge_pages(self, f: Routine, address: Register, size: Register) -> None:
        return


class _Semaphore(Record):
    """macOS has no `sem_init`. The C types take at most 64 bytes on any of these systems."""

    mutex = words(16)
    changed = words(16)
    count = words(1)


class _Posix(System):
    yield_function, process_function = "sched_yield", "getpid"

    def file_size(self, f: Routine, file: Register) -> Register:
        return f.c("lseek", f.c_int("fileno", file), 0, _SEEK_END)

    def map(self, f: Routine, file: Register, size: int) -> Register:
        prot_read, map_shared = 1, 1
        return f.c("mmap", 0, size, prot_read, map_shared, f.c_int("fileno", file), 0).at_least(0)

    def unmap(self, f: Routine, address: Register, size: int) -> None:
        f.c("munmap", address, size)

    def random_word(self, f: Routine) -> Register:
        f.c("getentropy", found := f.local(WORD, 1), 8)
        return found[0]

    def start_thread(self, f: Routine, function: Register, argument: Register) -> Register:
        failure = f.c_int("pthread_create", thread := f.local(WORD, 1), 0, function, argument)
        return failure.equals(0).choose(thread[0], 0)

    def join(self, f: Routine, thread: Register) -> None:
        f.c("pthread_join", thread, 0)

    def new_semaphore(self, f: Routine) -> Register:
        made = _Semaphore(f.c("calloc", _Semaphore.size(), 1))
        with f.when(~made.is_null()):
            f.c("pthread_mutex_init", made.mutex, 0)
            f.c("pthread_cond_init", made.changed, 0)
        return made.address

    def wait(self, f: Routine, semaphore: Register) -> None:
        own = _Semaphore(semaphore)
        f.c("pthread_mutex_lock", own.mutex)
        with f.forever() as posted:
            f.leave_if(own.count[0] > 0, posted)
            f.c("pthread_cond_wait", own.changed, own.mutex)
        own.count[0] -= 1
        f.c("pthread_mutex_unlock", own.mutex)

    def post(self, f: Routine, semaphore: Register) -> None:
        own = _Semaphore(semaphore)
        f.c("pthread_mutex_lock", own.mutex)
        own.count[0] += 1
        f.c("pthread_mutex_unlock", own.mutex)
        f.c("pthread_cond_signal", own.changed)

    def free_semaphore(self, f: Routine, semaphore: Register) -> None:
        own = _Semaphore(semaphore)
        f.c("pthread_cond_destroy", own.changed)
        f.c("pthread_mutex_destroy", own.mutex)
        f.c("free", own)


class Linux(_Posix):
    errno = "__errno_location"

    def triple(self, architecture: str) -> str:
        return f"{architecture}-unknown-linux-gnu"

    def cores(self, f: Routine) -> Register:
        """Those that the process may run on, or fewer if its container has a quota."""
        allowed, cores = f.local(WORD, count := 128), Variable(f.word(0))
        with f.when(f.c_int("sched_getaffinity", 0, 8 * count, allowed).equals(0)), f.loop(0, count) as n:
            cores.set(cores.get() + f.intrinsic("ctpop", allowed[n]))
        file, quota = f.c("fopen", f.string("/sys/fs/cgroup/cpu.max"), f.string("r")), f.local(WORD, 2)
        with f.when(file.to(BOOL)):
            with f.when(f.c_variadic("fscanf", 2, file, f.string("%lld %lld"), quota, quota + 1).equals(2)):
                cores.set(cores.get().at_most((quota[0] + quota[1] - 1) // quota[1].at_least(1)))
            f.c("fclose", file)
        return cores.get()

    def prefer_huge_pages(self, f: Routine, address: Register, size: Register) -> None:
        """From the size at which NumPy asks for them."""
        largest_page, madv_hugepage = 1 << 16, 14
        with f.when(size >= 1 << 22):
            start = (address + (largest_page - 1)) & -largest_page
            f.c("madvise", start, (address + size - start) & -largest_page, madv_hugepage)


class MacOS(_Posix):
    errno = "__error"

    def triple(self, architecture: str) -> str:
        return f"{'arm64' if architecture == 'aarch64' else architecture}-apple-macosx11.0"

    def setting(self, f: Routine, name: str) -> Register:
        """A number, or the first letters of a text. 0 if the system does not know it."""
        value, size = f.local(WORD, 8), f.local(WORD, 1)
        value[0], size[0] = 0, 64
        f.c("sysctlbyname", f.string(name), value, size, 0, 0)
        return value[0]

    def cores(self, f: Routine) -> Register:
        """All but the efficiency cores, as in `runtime/system.py`."""
        fast, slow = self.setting(f, "hw.perflevel0.logicalcpu"), int.from_bytes(b"Efficiency"[:8], "little")
        for level in "hw.perflevel1", "hw.perflevel2":
            name = self.setting(f, f"{level}.name")
            fast += (name.equals(0) | name.equals(slow)).choose(0, self.setting(f, f"{level}.logicalcpu"))
        return fast.equals(0).choose(self.setting(f, "hw.logicalcpu"), fast)


class Windows(System):
    """As MinGW links it."""

    errno, yield_function, process_function = "_errno", "SwitchToThread", "GetCurrentProcessId"
    _FOREVER = 0xFFFFFFFF

    def triple(self, architecture: str) -> str:
        return f"{architecture}-w64-windows-gnu"

    def file_size(self, f: Routine, file: Register) -> Register:
        return f.c("_lseeki64", f.c_int("_fileno", file), 0, _SEEK_END)

    def map(self, f: Routine, file: Register, size: int) -> Register:
        page_readonly, file_map_read = 2, 4
        mapping = f.c("CreateFileMappingW", f.c("_get_osfhandle", f.c_int("_fileno", file)), 0, page_readonly, 0, 0, 0)
        address = f.c("MapViewOfFile", mapping, file_map_read, 0, 0, size)
        f.c("CloseHandle", mapping)
        return address

    def unmap(self, f: Routine, address: Register, size: int) -> None:
        f.c("UnmapViewOfFile", address)

    def cores(self, f: Routine) -> Register:
        all_groups = 0xFFFF
        return f.c_int("GetActiveProcessorCount", all_groups)

    def random_word(self, f: Routine) -> Register:
        found = f.local(WORD, 1)
        for half in (0, 4):
            f.c("rand_s", found.of(UINT8) + half)
        return found[0]

    def start_thread(self, f: Routine, function: Register, argument: Register) -> Register:
        return f.c("_beginthreadex", 0, 0, function, argument, 0, 0)

    def join(self, f: Routine, thread: Register) -> None:
        self.wait(f, thread)
        f.c("CloseHandle", thread)

    def new_semaphore(self, f: Routine) -> Register:
        return f.c("CreateSemaphoreW", 0, 0, 2**31 - 1, 0)

    def wait(self, f: Routine, semaphore: Register) -> None:
        f.c("WaitForSingleObject", semaphore, self._FOREVER)

    def post(self, f: Routine, semaphore: Register) -> None:
        f.c("ReleaseSemaphore", semaphore, 1, 0)

    def free_semaphore(self, f: Routine, semaphore: Register) -> None:
        f.c("CloseHandle", semaphore)


# By the names of `sys.platform`.
SYSTEMS: dict[str, System] = {"linux": Linux(), "darwin": MacOS(), "win32": Windows()}

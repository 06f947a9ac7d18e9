"""The native side of the thread pool. `tensmith.runtime.call` describes the memory that it works on.

Each thread is dealt a contiguous range of a launch's tasks, so that it tends to read what it wrote in the launch
before. It takes them from the front, and then takes others' from the back. Only tasks that were taken are waited for,
so a worker that is asleep or descheduled holds nobody up.
"""

from tensmith.backends.cpu.language import WORD, Function, Pointer, Register, Variable, joined
from tensmith.backends.cpu.script.interpreter import interpreter_source
from tensmith.graph.dtypes import BOOL
from tensmith.runtime import call as layout

# Polls before a waiting thread offers its core to others, and before an idle worker sleeps: about 1.5 µs and 0.5 ms.
POLLS_PER_YIELD = 64
POLLS_BEFORE_SLEEP = 1 << 14
_HALF = 1 << 32


def _seat(pool: Pointer, thread: Register) -> Pointer:
    return pool + (thread * layout.SEAT_WORDS + layout.SEATS)


def _relax(f: Function, pool: Pointer, polls: Register, architecture: str) -> None:
    if architecture == "x86_64":
        f.run("llvm.x86.sse2.pause")
    elif architecture == "aarch64":
        f.run("llvm.aarch64.isb", "i32 15")
    with f.when((polls % POLLS_PER_YIELD).equals(POLLS_PER_YIELD - 1)):
        f.run_at(pool[layout.YIELD])


def _run_task(
    f: Function, launch: Pointer, call: Pointer, thread: Register, task: Register, previous: Register
) -> None:
    scratch = call[layout.SCRATCH] + thread * call[layout.SCRATCH_STRIDE]
    f.run_at(launch[layout.FUNCTION], (launch + layout.ARGUMENTS).address, call.address, task, previous, scratch)


def _take_tasks() -> str:
    f = Function(2)
    pool, me = f.parameters[0].pointer(WORD), f.parameters[1]
    taken, previous, turn = Variable(f.constant(0)), Variable(f.constant(-1)), Variable(f.constant(0))
    victim = Variable(me)
    with f.forever() as finished:
        own, tasks = turn.get().equals(0), _seat(pool, victim.get()) + layout.RANGE
        span = tasks.acquire()
        front, back = span % _HALF, span // _HALF
        with f.when(front < back), f.when(tasks.replace_if(span, own.choose(span + 1, span - _HALF))):
            # The launch cannot end, or its description change, until this thread reports what it took.
            task = own.choose(front, back - 1)
            _run_task(f, pool[layout.LAUNCH].pointer(WORD), pool[layout.CALL].pointer(WORD), me, task, previous.get())
            previous.set(task)
            taken.set(taken.get() + 1)
        with f.when(front >= back):
            # A worker that holds no task cannot tell which launch it would be joining. The caller always can.
            f.return_if(taken.get().equals(0) & (me > 0))
            turn.set(turn.get() + 1)
            f.leave_if(turn.get() >= pool[layout.TEAM], finished)
            victim.set((me + turn.get()) % pool[layout.TEAM])
    (pool + layout.DONE).atomically("add", taken.get())
    return f.text("take_tasks")


def _work(architecture: str) -> str:
    f = Function(1)
    seat = f.parameters[0].pointer(WORD)
    pool, polls = seat[layout.POOL].pointer(WORD), Variable(f.constant(0))

    def has_tasks() -> Register:
        span = (seat + layout.RANGE).acquire()
        return span % _HALF < span // _HALF

    with f.forever():
        with f.when(has_tasks()):
            f.run("take_tasks", pool.address, seat[layout.NUMBER])
            polls.set(f.constant(0))
        _relax(f, pool, polls.get(), architecture)
        polls.set(polls.get() + 1)
        with f.when(polls.get() > POLLS_BEFORE_SLEEP):
            # Tasks dealt just before this are not lost: their dealer takes them, and wakes this thread next time.
            (seat + layout.ASLEEP).release(1)
            f.run_at(pool[layout.WAIT], seat[layout.LOCK], "i32 1")
            polls.set(f.constant(0))
        f.return_if((seat + layout.DISMISSED).acquire().equals(1))
    return f.text("work")


def _share(f: Function, pool: Pointer, launch: Pointer, call: Pointer, team: Register, architecture: str) -> None:
    first, tasks = launch[layout.FIRST_TASK], launch[layout.TASKS]
    pool[layout.LAUNCH], pool[layout.CALL], pool[layout.TEAM], pool[layout.DONE] = launch.address, call.address, team, 0
    with f.loop(0, team) as thread:
        seat = _seat(pool, thread)
        (seat + layout.RANGE).release((first + (thread + 1) * tasks // team) * _HALF + first + thread * tasks // team)
        with f.when((seat + layout.ASLEEP).acquire().equals(1)), f.when((seat + layout.ASLEEP).replace_if(1, 0)):
            f.run_at(pool[layout.WAKE], seat[layout.LOCK])
    f.run("take_tasks", pool.address, 0)
    polls = Variable(f.constant(0))
    with f.forever() as finished:
        f.leave_if((pool + layout.DONE).acquire().equals(tasks), finished)
        _relax(f, pool, polls.get(), architecture)
        polls.set(polls.get() + 1)


def _launch(architecture: str) -> str:
    """Runs the launch at an address, on at most that many threads."""
    f = Function(3)
    call, launch, threads = f.parameters[0].pointer(WORD), f.parameters[1].pointer(WORD), f.parameters[2]
    pool, first, tasks = call[layout.CALL_POOL].pointer(WORD), launch[layout.FIRST_TASK], launch[layout.TASKS]
    with f.when(launch[layout.FUNCTION].equals(0)):
        with f.loop(first, first + tasks) as turn:
            call[layout.TURN], cursor = turn, Variable(f.constant(layout.ARGUMENTS))
            with f.forever() as finished:
                f.leave_if(cursor.get() >= launch[layout.LENGTH], finished)
                _step(f, call, launch, cursor, threads)
        f.return_if(f.constant(1, BOOL))
    team, shared = threads.at_most(tasks), Variable(f.constant(0))
    with f.when(team > 1), f.when((pool + layout.OWNER).replace_if(0, 1)):
        _share(f, pool, launch, call, team, architecture)
        (pool + layout.OWNER).release(0)
        shared.set(f.constant(1))
    # A caller that finds the pool busy with another's launch works alone.
    with f.when(shared.get().equals(0)), f.loop(0, tasks) as n:
        _run_task(f, launch, call, f.constant(0), first + n, (n > 0).choose(first + n - 1, -1))
    with f.when(~call[layout.FAULT_CHECK].equals(0)):
        call[layout.FAULT_LAUNCH] = launch[layout.LAUNCH_NUMBER]
    return f.text("launch")


def _step(f: Function, call: Pointer, launches: Pointer, cursor: Variable, threads: Register) -> None:
    launch = launches + cursor.get()
    f.run("launch", call.address, launch.address, threads)
    f.return_if(~call[layout.FAULT_CHECK].equals(0))
    cursor.set(cursor.get() + launch[layout.LENGTH])


def _run_table() -> str:
    """For a call whose base addresses are in place."""
    f = Function(2)
    call, table = (p.pointer(WORD) for p in f.parameters)
    call[layout.SCRATCH] = call[layout.BASES + layout.ARENA] + table[layout.TABLE_SCRATCH]
    call[layout.SCRATCH_STRIDE] = table[layout.TABLE_SCRATCH_STRIDE]
    cursor = Variable(f.constant(layout.FIRST_LAUNCH))
    with f.loop(0, table[layout.LAUNCHES]):
        _step(f, call, table, cursor, table[layout.TABLE_THREADS])
    return f.text("run_table")


def _run() -> str:
    f = Function(3)
    call, table, arrays = (p.pointer(WORD) for p in f.parameters)
    pool = call[layout.CALL_POOL].pointer(WORD)
    with f.loop(0, table[layout.ARRAYS]) as n:
        array = (arrays + pool[layout.TUPLE_ITEMS])[n].pointer(WORD)
        call[n + (layout.BASES + layout.FIRST_ARRAY)] = array[pool[layout.ARRAY_DATA]]
    f.run("run_table", call.address, table.address)
    return f.text("run")


def pool_source(architecture: str) -> str:
    functions = [_take_tasks(), _work(architecture), _launch(architecture), _run_table(), _run(), interpreter_source()]
    return joined(functions)

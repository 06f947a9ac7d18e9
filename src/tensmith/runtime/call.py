"""The memory that Python and generated code share, as offsets in 64-bit words.

This is part of the format of built files, whose code has these offsets compiled in. To move one takes a new format.
"""

# A call in flight. A kernel that finds an index out of range fills in the fault.
FAULT_CHECK, FAULT_VALUE, FAULT_EXTENT, FAULT_LAUNCH = range(4)
TURN = 4  # Of the loop of launches that is running.
CALL_POOL, SCRATCH, SCRATCH_STRIDE, BASES = range(8, 12)
# Its base addresses: of the arena, of the weights, and of each array that is passed.
ARENA, WEIGHTS, FIRST_ARRAY = range(3)

# A table: this header, then its launches.
LAUNCHES, TABLE_THREADS, TABLE_SCRATCH, TABLE_SCRATCH_STRIDE, ARRAYS, FIRST_LAUNCH = range(6)
# A launch, which runs TASKS tasks from FIRST_TASK on. One without a FUNCTION is a loop: its tasks are its turns, and in
# place of arguments it holds the launches that it repeats.
FUNCTION, LENGTH, LAUNCH_NUMBER, FIRST_TASK, TASKS, ARGUMENTS = range(6)

# The pool. Words that different threads write are 128 bytes apart, since processors fetch cache lines in pairs.
WAIT, WAKE, YIELD, TUPLE_ITEMS, ARRAY_DATA = range(5)
OWNER = 16
LAUNCH, CALL, TEAM = range(32, 35)
DONE = 48
SEATS = 64
# A thread's seat in it. The range holds the first task in its low half and the end in its high half.
RANGE, ASLEEP, LOCK, POOL, NUMBER = range(5)
DISMISSED = 5  # A worker that finds this set returns.
SEAT_WORDS = 16

# The memory of a script. A number takes a cell of two words, the low one first. The interpreter leaves why it stopped,
# and a detail. The host sets the work until the next pause, the work above which it wants to run a segment itself, the
# bytes of the arena, and the most bytes that a segment may need.
PLACE, STOPPED, DETAIL, BUDGET, HEAVY_WORK, ARENA_BYTES, MEMORY_LIMIT = range(0, 14, 2)
FREE_BLOCKS = 16  # For each power of two, the first free block of that many bytes.
SCRIPT_CALL = 80  # The call that its kernels see.
# Why it stopped, unless at one of the script's own `stops`: at its end, to let signals be seen, for a block whose power
# of two is the detail, at a fault in the table that is the detail, or at something that only Python can deal with.
FINISHED, PAUSED, NEEDS_BLOCK, FAULTED, GAVE_UP = range(-5, 0)
# A block of memory for a tensor. Its data comes after these words.
REFERENCES, POWER, NEXT_BLOCK = range(3)
BLOCK_WORDS = 8
UNBOUND = 1 << 64  # In the cell of a symbol that has no value yet.

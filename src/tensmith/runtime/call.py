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
SEAT_WORDS = 16

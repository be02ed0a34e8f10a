"""The native code that walks a table of steps and shares each among threads.

A step's tasks are cut into chunks, and each thread's slot is given a range of them: in one word, so that a
compare-and-swap claims one. A thread takes from the front of its own range, and then from the backs of the others'.
The same rows thus stay with the same core from layer to layer, and a run ends even if no worker is alive.
"""

from __future__ import annotations

import time

from dunnock.backends.cpu.native.words import Frame, Record, Shared, Slot
from dunnock.backends.cpu.target import Target, is_aarch64

SPIN_NANOSECONDS = 4_000_000
"""How long an idle worker stays awake. Waking one takes about 150 microseconds."""


def field(name: str, base: str, word: int, load: str | None = None) -> str:
    """Define %name: the address of a word, or with `load`, its value."""
    if load is None:
        return f"%{name} = getelementptr i64, ptr %{base}, i64 {word}"
    return f"{field(name + '.at', base, word)}\n  %{name} = load {load}, ptr %{name}.at"


def source(name: str, target: Target) -> str:
    """Defines `i64 name(pool, frame)`, which gives the step that ended it early or -1, and `name.worker(slot)`."""
    pause = "@llvm.aarch64.hint(i32 1)" if is_aarch64(target.triple) else "@llvm.x86.sse2.pause()"
    return f"""
declare void @llvm.aarch64.hint(i32)
declare void @llvm.x86.sse2.pause()
declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)

define private ptr @slot_of(ptr %pool, i64 %thread) nounwind {{
  {field("slots", "pool", Shared.SLOTS)}
  %slot = getelementptr [{Slot.SIZE} x i64], ptr %slots, i64 %thread
  ret ptr %slot
}}

define private i64 @share(i64 %total, i64 %part, i64 %parts) nounwind {{
  %scaled = mul i64 %total, %part
  %start = udiv i64 %scaled, %parts
  ret i64 %start
}}

define private void @run_chunk(ptr %frame, ptr %record, i64 %chunk, i64 %thread, ptr %memo) nounwind {{
  {field("addresses", "frame", Frame.ADDRESSES, "ptr")}
  {field("scratches", "frame", Frame.SCRATCH, "ptr")}
  {field("stride", "frame", Frame.SCRATCH_STRIDE, "i64")}
  {field("fault", "frame", Frame.FAULT)}
  {field("place", "record", Record.KERNEL, "i64")}
  {field("tasks", "record", Record.TASKS, "i64")}
  {field("chunks", "record", Record.CHUNKS, "i64")}
  {field("distance", "record", Record.ARGUMENTS, "i64")}
  %kernel.at = getelementptr ptr, ptr %addresses, i64 %place
  %kernel = load ptr, ptr %kernel.at
  %arguments = getelementptr i64, ptr %record, i64 %distance
  %offset = mul i64 %stride, %thread
  %scratch = getelementptr i8, ptr %scratches, i64 %offset
  %following = add i64 %chunk, 1
  %first = call i64 @share(i64 %tasks, i64 %chunk, i64 %chunks)
  %last = call i64 @share(i64 %tasks, i64 %following, i64 %chunks)
  call void %kernel(ptr %arguments, ptr %addresses, i64 %first, i64 %last, ptr %scratch, ptr %memo, ptr %fault)
  ret void
}}

; The step cannot end while this thread has a claim that it has not reported, so what the slots name stays valid.
define private void @drain(ptr %pool, i64 %thread) nounwind {{
start:
  %memo = alloca i64
  %done = alloca i64
  store i64 -1, ptr %memo
  store i64 0, ptr %done
  {field("threads", "pool", Shared.THREADS, "i64")}
  br label %visit
visit:
  %distance = phi i64 [0, %start], [%further, %emptied]
  %unwrapped = add i64 %thread, %distance
  %owner = urem i64 %unwrapped, %threads
  %slot = call ptr @slot_of(ptr %pool, i64 %owner)
  %is_own = icmp eq i64 %distance, 0
  br label %look
look:
  %range = load atomic i64, ptr %slot monotonic, align 8
  %front = and i64 %range, 4294967295
  %end = lshr i64 %range, 32
  %has_work = icmp ult i64 %front, %end
  br i1 %has_work, label %claim, label %emptied
claim:
  %change = select i1 %is_own, i64 1, i64 -4294967296
  %rest = add i64 %range, %change
  %swap = cmpxchg ptr %slot, i64 %range, i64 %rest acquire monotonic
  %won = extractvalue {{i64, i1}} %swap, 1
  br i1 %won, label %work, label %look
work:
  %back = sub i64 %end, 1
  %chunk = select i1 %is_own, i64 %front, i64 %back
  {field("record", "slot", Slot.RECORD, "ptr")}
  {field("frame", "slot", Slot.FRAME, "ptr")}
  call void @run_chunk(ptr %frame, ptr %record, i64 %chunk, i64 %thread, ptr %memo)
  %before = load i64, ptr %done
  %after = add i64 %before, 1
  store i64 %after, ptr %done
  br label %look
emptied:
  %further = add i64 %distance, 1
  %has_more = icmp ult i64 %further, %threads
  br i1 %has_more, label %visit, label %report
report:
  %count = load i64, ptr %done
  {field("unfinished", "pool", Shared.UNFINISHED)}
  atomicrmw sub ptr %unfinished, i64 %count release
  ret void
}}

; Wait some microseconds for a range to hold work, or for a count to reach zero. If it does not, yield and say so.
define private i1 @spin(ptr %word, i1 %is_range) nounwind {{
start:
  br label %look
look:
  %turn = phi i64 [0, %start], [%next, %rest]
  %value = load atomic i64, ptr %word acquire, align 8
  %front = and i64 %value, 4294967295
  %end = lshr i64 %value, 32
  %has_work = icmp ult i64 %front, %end
  %is_zero = icmp eq i64 %value, 0
  %is_ready = select i1 %is_range, i1 %has_work, i1 %is_zero
  br i1 %is_ready, label %ready, label %rest
rest:
  call void {pause}
  %next = add i64 %turn, 1
  %goes_on = icmp ult i64 %next, 1024
  br i1 %goes_on, label %look, label %give_way
give_way:
  call i32 @sched_yield()
  ret i1 false
ready:
  ret i1 true
}}

define private void @share_step(ptr %pool, ptr %frame, ptr %record, i64 %chunks) nounwind {{
start:
  {field("threads", "pool", Shared.THREADS, "i64")}
  {field("unfinished", "pool", Shared.UNFINISHED)}
  {field("has_sleepers", "pool", Shared.HAS_SLEEPERS)}
  {field("mutex", "pool", Shared.MUTEX)}
  {field("condition", "pool", Shared.CONDITION)}
  ; Added, not stored: a late worker may be subtracting its zero.
  atomicrmw add ptr %unfinished, i64 %chunks monotonic
  br label %deal
deal:
  %thread = phi i64 [0, %start], [%following, %deal]
  %following = add i64 %thread, 1
  %front = call i64 @share(i64 %chunks, i64 %thread, i64 %threads)
  %end = call i64 @share(i64 %chunks, i64 %following, i64 %threads)
  %high = shl i64 %end, 32
  %range = or i64 %high, %front
  %slot = call ptr @slot_of(ptr %pool, i64 %thread)
  {field("slot_record", "slot", Slot.RECORD)}
  {field("slot_frame", "slot", Slot.FRAME)}
  store ptr %record, ptr %slot_record
  store ptr %frame, ptr %slot_frame
  store atomic i64 %range, ptr %slot release, align 8
  %has_more = icmp ult i64 %following, %threads
  br i1 %has_more, label %deal, label %dealt
dealt:
  ; A worker that falls asleep just after this misses one step, and its range is taken by the others.
  %sleepers = load atomic i64, ptr %has_sleepers monotonic, align 8
  %must_wake = icmp ne i64 %sleepers, 0
  br i1 %must_wake, label %wake, label %work
wake:
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i64 0, ptr %has_sleepers monotonic, align 8
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr %condition)
  br label %work
work:
  call void @drain(ptr %pool, i64 0)
  br label %wait
wait:
  %is_finished = call i1 @spin(ptr %unfinished, i1 false)
  br i1 %is_finished, label %finished, label %wait
finished:
  ret void
}}

define i64 @{name}(ptr %pool, ptr %frame) nounwind {{
start:
  %memo = alloca i64
  {field("records", "frame", Frame.STEPS, "ptr")}
  {field("count", "frame", Frame.STEP_COUNT, "i64")}
  {field("fault", "frame", Frame.FAULT)}
  {field("stop", "frame", Frame.STOP, "ptr")}
  {field("clocks", "frame", Frame.CLOCKS, "ptr")}
  %is_timed = icmp ne ptr %clocks, null
  store i64 0, ptr %fault
  br label %begin
begin:
  %step = phi i64 [0, %start], [%following, %check]
  br i1 %is_timed, label %note, label %next
note:
  %time = call i64 @now()
  %clock = getelementptr i64, ptr %clocks, i64 %step
  store i64 %time, ptr %clock
  br label %next
next:
  %has_more = icmp ult i64 %step, %count
  br i1 %has_more, label %choose, label %finished
choose:
  %record = getelementptr [{len(Record)} x i64], ptr %records, i64 %step
  {field("chunks", "record", Record.CHUNKS, "i64")}
  switch i64 %chunks, label %together [i64 0, label %check i64 1, label %alone]
alone:
  store i64 -1, ptr %memo
  call void @run_chunk(ptr %frame, ptr %record, i64 0, i64 0, ptr %memo)
  br label %check
together:
  call void @share_step(ptr %pool, ptr %frame, ptr %record, i64 %chunks)
  br label %check
check:
  %following = add i64 %step, 1
  %status = load i64, ptr %fault
  %must_stop = load atomic i64, ptr %stop monotonic, align 8
  %either = or i64 %status, %must_stop
  %is_sound = icmp eq i64 %either, 0
  br i1 %is_sound, label %begin, label %faulted
faulted:
  ret i64 %step
finished:
  ret i64 -1
}}

define private i64 @now() nounwind {{
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 {time.CLOCK_MONOTONIC}, ptr %time)
  {field("seconds", "time", 0, "i64")}
  {field("fraction", "time", 1, "i64")}
  %whole = mul i64 %seconds, 1000000000
  %total = add i64 %whole, %fraction
  ret i64 %total
}}

define ptr @{name}.worker(ptr %slot) nounwind {{
start:
  {field("pool", "slot", Slot.POOL, "ptr")}
  {field("thread", "slot", Slot.THREAD, "i64")}
  {field("has_sleepers", "pool", Shared.HAS_SLEEPERS)}
  {field("mutex", "pool", Shared.MUTEX)}
  {field("condition", "pool", Shared.CONDITION)}
  br label %idle
idle:
  %since = call i64 @now()
  br label %watch
watch:
  %has_work = call i1 @spin(ptr %slot, i1 true)
  br i1 %has_work, label %work, label %tire
work:
  call void @drain(ptr %pool, i64 %thread)
  br label %idle
tire:
  %time = call i64 @now()
  %waited = sub i64 %time, %since
  %is_tired = icmp sgt i64 %waited, {SPIN_NANOSECONDS}
  br i1 %is_tired, label %lock, label %watch
lock:
  call i32 @pthread_mutex_lock(ptr %mutex)
  {field("quit_flag", "pool", Shared.MUST_QUIT, "i64")}
  %must_quit = icmp ne i64 %quit_flag, 0
  br i1 %must_quit, label %quit, label %sleep
quit:
  call i32 @pthread_mutex_unlock(ptr %mutex)
  ret ptr null
sleep:
  store atomic i64 1, ptr %has_sleepers monotonic, align 8
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %idle
}}
"""


def python_entry(name: str) -> str:
    """Defines `name.entry(frame, ends)`, of an array and a tuple of arrays, for `entry.Entry`.

    A tuple's length and an array's address each stand right after the header that every object has.
    """
    header = object.__basicsize__ // 8
    return f"""
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyLong_FromLongLong(i64)

define ptr @{name}.entry(ptr %self, ptr %tuple) nounwind {{
start:
  {field("frame", "self", header, "ptr")}
  {field("addresses", "frame", Frame.ADDRESSES, "ptr")}
  {field("pool", "frame", Frame.POOL, "ptr")}
  {field("count", "tuple", header, "i64")}
  {field("first", "frame", Frame.FIRST_ITEM, "i64")}
  %items = getelementptr i64, ptr %tuple, i64 %first
  br label %next
next:
  %place = phi i64 [0, %start], [%following, %take]
  %has_more = icmp ult i64 %place, %count
  br i1 %has_more, label %take, label %walk
take:
  %item = getelementptr ptr, ptr %items, i64 %place
  %array = load ptr, ptr %item
  {field("data", "array", header, "ptr")}
  %address = getelementptr ptr, ptr %addresses, i64 %place
  store ptr %data, ptr %address
  %following = add i64 %place, 1
  br label %next
walk:
  %state = call ptr @PyEval_SaveThread()
  %step = call i64 @{name}(ptr %pool, ptr %frame)
  call void @PyEval_RestoreThread(ptr %state)
  %result = call ptr @PyLong_FromLongLong(i64 %step)
  ret ptr %result
}}
"""

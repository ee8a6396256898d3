; Runs a plan's stages, each spread over threads. Nothing here needs Python's GIL.
; plan.py builds the tables, and runtime.py starts the workers. A plan is one block of words that
; may lie anywhere: it names its own tables by their offsets, and functions by their numbers.

%Plan = type { i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64 }
;   inputs, results, number of derived addresses and their table, number of stages and their table,
;   most threads of use, bytes of a thread's workspace, and where in a call's memory there begin:
;   the frame, the part of that which starts as zeros, and the workspaces
%Fixed = type { ptr, ptr, ptr, ptr, ptr, i64, ptr, ptr, ptr, ptr }  ; as told at run_in
%Derived = type { i64, i64 }       ; an earlier entry of the address table, and an offset from it
%Stage = type { i64, i64, i64, i64 }
;   function, number of chunks, table of each chunk's first piece, and the entry of a flag that
;   says whether to run it, or of null
%Piece = type { i64, i64, i64 }    ; record, begin, end
%Job = type { ptr, ptr, i64, i64, ptr }
;   stage, address table, next chunk, places left in a team, function
%Pool = type { ptr, i64, ptr, ptr }
;   lock of whoever uses the pool, number of workers, their table; or, last, GOMP_parallel
%Worker = type { ptr, ptr, ptr, i64 }  ; lock to wake it, lock that tells it is done, job, number

declare ptr @malloc(i64)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare ptr @llvm.ptrmask.p0.i64(ptr, i64)
declare void @free(ptr)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare i64 @llvm.smin.i64(i64, i64)
; CPython's locks are the one portable semaphore that every Python process has.
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)

; Takes chunks until none is left. The caller's floating-point mode is restored.
define internal void @work(ptr %job, i64 %thread) noinline #0 {
entry:
  %mode = call i32 @enter_float_mode()
  %stage = load ptr, ptr %job
  %addresses.at = getelementptr %Job, ptr %job, i64 0, i32 1
  %addresses = load ptr, ptr %addresses.at
  %next = getelementptr %Job, ptr %job, i64 0, i32 2
  %fields = load %Stage, ptr %stage
  %function.at = getelementptr %Job, ptr %job, i64 0, i32 4
  %function = load ptr, ptr %function.at
  %plan.at = getelementptr ptr, ptr %addresses, i64 6
  %plan = load ptr, ptr %plan.at
  %count = extractvalue %Stage %fields, 1
  %chunks.offset = extractvalue %Stage %fields, 2
  %chunks = getelementptr i8, ptr %plan, i64 %chunks.offset
  br label %claim
claim:
  %chunk = atomicrmw add ptr %next, i64 1 monotonic
  %claimed = icmp slt i64 %chunk, %count
  br i1 %claimed, label %open, label %done
open:
  %first.at = getelementptr i64, ptr %chunks, i64 %chunk
  %first.offset = load i64, ptr %first.at
  %first = getelementptr i8, ptr %plan, i64 %first.offset
  %stop.at = getelementptr i64, ptr %first.at, i64 1
  %stop.offset = load i64, ptr %stop.at
  %stop = getelementptr i8, ptr %plan, i64 %stop.offset
  br label %each
each:
  %piece.at = phi ptr [ %first, %open ], [ %following, %each ]
  %piece = load %Piece, ptr %piece.at
  %record.offset = extractvalue %Piece %piece, 0
  %record = getelementptr i8, ptr %plan, i64 %record.offset
  %begin = extractvalue %Piece %piece, 1
  %end = extractvalue %Piece %piece, 2
  call void %function(ptr %addresses, ptr %record, i64 %begin, i64 %end, i64 %thread)
  %following = getelementptr %Piece, ptr %piece.at, i64 1
  %more = icmp ult ptr %following, %stop
  br i1 %more, label %each, label %claim
done:
  call void @leave_float_mode(i32 %mode)
  ret void
}

; Takes a lock. It spins briefly first, since the wait is often shorter than a sleep.
define internal void @acquire(ptr %lock) #0 {
entry:
  br label %try
try:
  %attempt = phi i32 [ 0, %entry ], [ %again, %failed ]
  %got = call i32 @PyThread_acquire_lock(ptr %lock, i32 0)
  %taken = icmp ne i32 %got, 0
  br i1 %taken, label %done, label %failed
failed:
  %again = add i32 %attempt, 1
  %patient = icmp slt i32 %again, 4000
  br i1 %patient, label %try, label %sleep
sleep:
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %done
done:
  ret void
}

; The life of a worker thread.
define void @serve(ptr %worker) #0 {
entry:
  %fields = load %Worker, ptr %worker
  %wake = extractvalue %Worker %fields, 0
  %finished = extractvalue %Worker %fields, 1
  %number = extractvalue %Worker %fields, 3
  %job.at = getelementptr %Worker, ptr %worker, i64 0, i32 2
  br label %wait
wait:
  call void @acquire(ptr %wake)
  %job = load ptr, ptr %job.at
  call void @work(ptr %job, i64 %number)
  call void @PyThread_release_lock(ptr %finished)
  br label %wait
}

; What each thread of an OpenMP team does.
define internal void @join(ptr %job) #0 {
entry:
  %left.at = getelementptr %Job, ptr %job, i64 0, i32 3
  %left = atomicrmw sub ptr %left.at, i64 1 monotonic
  %welcome = icmp sgt i64 %left, 0
  br i1 %welcome, label %help, label %done
help:
  %thread = sub i64 %left, 1
  call void @work(ptr %job, i64 %thread)
  br label %done
done:
  ret void
}

; Does a job on this thread and on up to `threads - 1` workers, if nobody else is using them.
define internal void @share(ptr %job, i64 %threads, ptr %pool) #0 {
entry:
  %parallel.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %parallel = load ptr, ptr %parallel.at
  %is.team = icmp ne ptr %parallel, null
  %several = icmp sgt i64 %threads, 1
  %borrows = and i1 %is.team, %several
  br i1 %borrows, label %borrow, label %own
borrow:  ; The whole team is called, since OpenMP would end the threads that a smaller one leaves out.
  %left.at = getelementptr %Job, ptr %job, i64 0, i32 3
  store i64 %threads, ptr %left.at
  call void %parallel(ptr @join, ptr %job, i32 0, i32 0)
  ret void
own:
  %lock = load ptr, ptr %pool
  %size.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %size = load atomic i64, ptr %size.at acquire, align 8
  %workers.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %workers = load ptr, ptr %workers.at
  %wanted = sub i64 %threads, 1
  %helpers = call i64 @llvm.smin.i64(i64 %wanted, i64 %size)
  %any = icmp sgt i64 %helpers, 0
  br i1 %any, label %reserve, label %alone
reserve:
  %got = call i32 @PyThread_acquire_lock(ptr %lock, i32 0)
  %reserved = icmp ne i32 %got, 0
  br i1 %reserved, label %post, label %alone
alone:
  call void @work(ptr %job, i64 0)
  ret void
post:
  %i = phi i64 [ 0, %reserve ], [ %i.next, %post ]
  %wake.at = getelementptr %Worker, ptr %workers, i64 %i
  %job.at = getelementptr %Worker, ptr %wake.at, i64 0, i32 2
  store ptr %job, ptr %job.at
  %wake = load ptr, ptr %wake.at
  call void @PyThread_release_lock(ptr %wake)
  %i.next = add i64 %i, 1
  %posting = icmp slt i64 %i.next, %helpers
  br i1 %posting, label %post, label %together
together:
  call void @work(ptr %job, i64 0)
  br label %collect
collect:  ; A worker that has not woken yet is not waited for: its call is taken back.
  %j = phi i64 [ 0, %together ], [ %j.next, %collected ]
  %worker = getelementptr %Worker, ptr %workers, i64 %j
  %call = load ptr, ptr %worker
  %back = call i32 @PyThread_acquire_lock(ptr %call, i32 0)
  %asleep = icmp ne i32 %back, 0
  br i1 %asleep, label %collected, label %join
join:
  %finished.at = getelementptr %Worker, ptr %worker, i64 0, i32 1
  %finished = load ptr, ptr %finished.at
  call void @acquire(ptr %finished)
  br label %collected
collected:
  %j.next = add i64 %j, 1
  %collecting = icmp slt i64 %j.next, %helpers
  br i1 %collecting, label %collect, label %done
done:
  call void @PyThread_release_lock(ptr %lock)
  ret void
}

; Runs a plan. Returns false, having written nothing, if there is no memory for it.
define zeroext i1 @run(ptr %plan.at, ptr %functions, ptr %inputs, ptr %results, ptr %singles,
                       ptr %doubles, i64 %allowed, ptr %pool) #0 {
entry:
  %plan = load %Plan, ptr %plan.at
  %most = extractvalue %Plan %plan, 6
  %threads = call i64 @llvm.smin.i64(i64 %allowed, i64 %most)
  %room = extractvalue %Plan %plan, 7
  %rooms = mul i64 %room, %threads
  %fixed.size = extractvalue %Plan %plan, 10
  %size = add i64 %fixed.size, %rooms
  %padded.size = add i64 %size, 64
  %memory = call ptr @malloc(i64 %padded.size)
  %failed = icmp eq ptr %memory, null
  br i1 %failed, label %fail, label %go
fail:
  ret i1 false
go:
  %further = getelementptr i8, ptr %memory, i64 64
  %aligned = call ptr @llvm.ptrmask.p0.i64(ptr %further, i64 -64)
  call void @run_in(ptr %aligned, ptr %plan.at, ptr %functions, ptr %inputs, ptr %results,
                    ptr %singles, ptr %doubles, i64 %threads, ptr %pool)
  call void @free(ptr %memory)
  ret i1 true
}

; Runs a plan in some memory, which begins with the address table. That is: frame, null, float32
; numbers, float64 numbers, workspaces and the size of one, the plan, its functions, the pool, this
; function, inputs, results, derived.
define internal void @run_in(ptr %addresses, ptr %plan.at, ptr %functions, ptr %inputs,
                             ptr %results, ptr %singles, ptr %doubles, i64 %threads, ptr %pool) #0 {
fill:
  %job = alloca %Job, align 64
  %plan = load %Plan, ptr %plan.at
  %inputs.count = extractvalue %Plan %plan, 0
  %results.count = extractvalue %Plan %plan, 1
  %derived.count = extractvalue %Plan %plan, 2
  %derived.offset = extractvalue %Plan %plan, 3
  %derived = getelementptr i8, ptr %plan.at, i64 %derived.offset
  %stages.count = extractvalue %Plan %plan, 4
  %stages.offset = extractvalue %Plan %plan, 5
  %stages = getelementptr i8, ptr %plan.at, i64 %stages.offset
  %room = extractvalue %Plan %plan, 7
  %frame.offset = extractvalue %Plan %plan, 8
  %frame = getelementptr i8, ptr %addresses, i64 %frame.offset
  %zeros.offset = extractvalue %Plan %plan, 9
  %zeros = getelementptr i8, ptr %addresses, i64 %zeros.offset
  %workspaces.offset = extractvalue %Plan %plan, 10
  %workspaces = getelementptr i8, ptr %addresses, i64 %workspaces.offset
  %zeros.size = sub i64 %workspaces.offset, %zeros.offset
  call void @llvm.memset.p0.i64(ptr %zeros, i8 0, i64 %zeros.size, i1 false)
  %with.0 = insertvalue %Fixed zeroinitializer, ptr %frame, 0
  %with.2 = insertvalue %Fixed %with.0, ptr %singles, 2
  %with.3 = insertvalue %Fixed %with.2, ptr %doubles, 3
  %with.4 = insertvalue %Fixed %with.3, ptr %workspaces, 4
  %with.5 = insertvalue %Fixed %with.4, i64 %room, 5
  %with.6 = insertvalue %Fixed %with.5, ptr %plan.at, 6
  %with.7 = insertvalue %Fixed %with.6, ptr %functions, 7
  %with.8 = insertvalue %Fixed %with.7, ptr %pool, 8
  %with.9 = insertvalue %Fixed %with.8, ptr @run_in, 9
  store %Fixed %with.9, ptr %addresses
  %inputs.at = getelementptr %Fixed, ptr %addresses, i64 1
  %inputs.size = mul i64 %inputs.count, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %inputs.at, ptr %inputs, i64 %inputs.size, i1 false)
  %results.at = getelementptr ptr, ptr %inputs.at, i64 %inputs.count
  %results.size = mul i64 %results.count, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %results.at, ptr %results, i64 %results.size, i1 false)
  %derived.at = getelementptr ptr, ptr %results.at, i64 %results.count
  br label %deriving
deriving:
  %d = phi i64 [ 0, %fill ], [ %d.next, %derive ]
  %d.more = icmp slt i64 %d, %derived.count
  br i1 %d.more, label %derive, label %staging
derive:
  %rule.at = getelementptr %Derived, ptr %derived, i64 %d
  %rule = load %Derived, ptr %rule.at
  %base.entry = extractvalue %Derived %rule, 0
  %offset = extractvalue %Derived %rule, 1
  %base.at = getelementptr ptr, ptr %addresses, i64 %base.entry
  %base = load ptr, ptr %base.at
  %address = getelementptr i8, ptr %base, i64 %offset
  %address.at = getelementptr ptr, ptr %derived.at, i64 %d
  store ptr %address, ptr %address.at
  %d.next = add i64 %d, 1
  br label %deriving
staging:
  %s = phi i64 [ 0, %deriving ], [ %s.next, %staged ]
  %s.more = icmp slt i64 %s, %stages.count
  br i1 %s.more, label %find, label %done
find:
  %stage.at = getelementptr %Stage, ptr %stages, i64 %s
  %flag.entry.at = getelementptr %Stage, ptr %stage.at, i64 0, i32 3
  %flag.entry = load i64, ptr %flag.entry.at
  %flag.at.at = getelementptr ptr, ptr %addresses, i64 %flag.entry
  %flag.at = load ptr, ptr %flag.at.at
  %always = icmp eq ptr %flag.at, null
  br i1 %always, label %stage, label %ask
ask:
  %flag = load i1, ptr %flag.at
  br i1 %flag, label %stage, label %staged
stage:
  %with.stage = insertvalue %Job zeroinitializer, ptr %stage.at, 0
  %with.addresses = insertvalue %Job %with.stage, ptr %addresses, 1
  %number = load i64, ptr %stage.at
  %function.at = getelementptr ptr, ptr %functions, i64 %number
  %function = load ptr, ptr %function.at
  %with.function = insertvalue %Job %with.addresses, ptr %function, 4
  store %Job %with.function, ptr %job
  %chunks.at = getelementptr %Stage, ptr %stage.at, i64 0, i32 1
  %chunks = load i64, ptr %chunks.at
  %useful = call i64 @llvm.smin.i64(i64 %threads, i64 %chunks)
  call void @share(ptr %job, i64 %useful, ptr %pool)
  br label %staged
staged:
  %s.next = add i64 %s, 1
  br label %staging
done:
  ret void
}

; An XLA FFI handler that runs plans of the llvm target. ffi.py fills in the names after dollars.
; The operands are a plan's inputs, its float32 numbers, its float64 numbers, and the plan itself.
; The structures are those of XLA's c_api.h, as far as they are used.

%Frame = type { i64, ptr, ptr, ptr, i32, %Buffers, %Buffers }
;   size, extension, API, context, stage, arguments, results
%Buffers = type { i64, ptr, i64, ptr, ptr }      ; size, extension, count, kinds, buffers
%Buffer = type { i64, ptr, i32, ptr }            ; size, extension, dtype, data
%Extension = type { i64, i32, ptr, ptr }         ; size, kind, next, metadata
%Metadata = type { i64, i64, ptr, i32, i32, i32 }  ; size, version (size, extension, major, minor), traits
%Api = type { [6 x i64], ptr }                   ; header, the function that makes an error
%Error = type { i64, ptr, ptr, i32 }             ; size, extension, message, code

@functions = private constant [$count x i64] [$functions]
@no_memory = private constant [24 x i8] c"samebits: out of memory\00"

define internal void @gather(ptr %buffers, i64 %count, ptr %table) #0 {
entry:
  br label %next
next:
  %i = phi i64 [ 0, %entry ], [ %i.next, %copy ]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %copy, label %done
copy:
  %buffer.at = getelementptr ptr, ptr %buffers, i64 %i
  %buffer = load ptr, ptr %buffer.at
  %data.at = getelementptr %Buffer, ptr %buffer, i64 0, i32 3
  %data = load ptr, ptr %data.at
  %entry.at = getelementptr ptr, ptr %table, i64 %i
  store ptr %data, ptr %entry.at
  %i.next = add i64 %i, 1
  br label %next
done:
  ret void
}

declare ptr @malloc(i64)
declare void @free(ptr)

define ptr @handler(ptr %frame.at) #0 {
entry:
  %error = alloca %Error
  %extension.at = getelementptr %Frame, ptr %frame.at, i64 0, i32 1
  %extension = load ptr, ptr %extension.at
  %plain = icmp eq ptr %extension, null
  br i1 %plain, label %check, label %extended
extended:
  %kind.at = getelementptr %Extension, ptr %extension, i64 0, i32 1
  %kind = load i32, ptr %kind.at
  %asks = icmp eq i32 %kind, 1
  br i1 %asks, label %handshake, label %check
handshake:  ; Version 0.1 has all that is used here, and every release accepts it.
  %metadata.at = getelementptr %Extension, ptr %extension, i64 0, i32 3
  %metadata = load ptr, ptr %metadata.at
  %version.at = getelementptr %Metadata, ptr %metadata, i64 0, i32 1
  store { i64, ptr, i32, i32 } { i64 24, ptr null, i32 0, i32 $minor }, ptr %version.at
  %traits.at = getelementptr %Metadata, ptr %metadata, i64 0, i32 5
  store i32 0, ptr %traits.at
  ret ptr null
check:  ; If the frame is laid out otherwise, follow no pointer: the self-test will notice.
  %frame = load %Frame, ptr %frame.at
  %stage = extractvalue %Frame %frame, 4
  %operands = extractvalue %Frame %frame, 5, 2
  %results = extractvalue %Frame %frame, 6, 2
  %executes = icmp eq i32 %stage, $execute
  %either = or i64 %operands, %results
  %sensible = icmp ult i64 %either, 65536
  %expected = and i1 %executes, %sensible
  br i1 %expected, label %allocate, label %done
allocate:
  %buffers = add i64 %operands, %results
  %size = mul i64 %buffers, 8
  %inputs = call ptr @malloc(i64 %size)
  %refused = icmp eq ptr %inputs, null
  br i1 %refused, label %fail, label %run
run:  ; A result that is an updated operand has that operand's buffer, and new ones come first.
  %outputs = getelementptr ptr, ptr %inputs, i64 %operands
  %operand.buffers = extractvalue %Frame %frame, 5, 4
  %result.buffers = extractvalue %Frame %frame, 6, 4
  call void @gather(ptr %operand.buffers, i64 %operands, ptr %inputs)
  call void @gather(ptr %result.buffers, i64 %results, ptr %outputs)
  %singles.at = getelementptr ptr, ptr %outputs, i64 -3
  %singles = load ptr, ptr %singles.at
  %doubles.at = getelementptr ptr, ptr %outputs, i64 -2
  %doubles = load ptr, ptr %doubles.at
  %plan.at = getelementptr ptr, ptr %outputs, i64 -1
  %plan = load ptr, ptr %plan.at
  %threads = load i64, ptr inttoptr (i64 $threads to ptr)
  %ran = call zeroext i1 inttoptr (i64 $run to ptr)(
      ptr %plan, ptr @functions, ptr %inputs, ptr %outputs, ptr %singles, ptr %doubles,
      i64 %threads, ptr inttoptr (i64 $pool to ptr))
  call void @free(ptr %inputs)
  br i1 %ran, label %done, label %fail
fail:
  store %Error { i64 28, ptr null, ptr @no_memory, i32 8 }, ptr %error
  %api = extractvalue %Frame %frame, 2
  %create.at = getelementptr %Api, ptr %api, i64 0, i32 1
  %create = load ptr, ptr %create.at
  %made = call ptr %create(ptr %error)
  ret ptr %made
done:
  ret ptr null
}

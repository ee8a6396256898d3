; Reads the address and layout of each tensor in a Python list, through DLPack's C exchange
; interface, if all of them are plain and have their memory. The caller holds the GIL.

%Torch = type { ptr, ptr, ptr, i64, i64, i64, i64, i64 }
;   DLPack's export, the two plain types, and then which word holds each of these: a Python
;   tensor's TensorImpl; that one's dispatch keys and its StorageImpl; that one's data and size
%DLTensor = type { ptr, i64, i32, i32, ptr, ptr, i64 }
;   data, device, number of dimensions, dtype, shape, strides, byte offset

declare ptr @PyList_GetItem(ptr, i64)
declare ptr @PyObject_Type(ptr)
declare void @Py_DecRef(ptr)
declare void @PyErr_Clear()
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)

define internal i1 @is.known(ptr %item, ptr %type.a, ptr %type.b) #0 {
  %type = call ptr @PyObject_Type(ptr %item)
  call void @Py_DecRef(ptr %type)
  %is.a = icmp eq ptr %type, %type.a
  %is.b = icmp eq ptr %type, %type.b
  %known = or i1 %is.a, %is.b
  ret i1 %known
}

; Most of the time goes into cache misses, so this asks for later tensors: first for the Python
; object, then for what its third word points to. Should that be no pointer, the hint is ignored.
define internal void @foresee(ptr %list, i64 %count, i64 %i, ptr %type.a, ptr %type.b) #0 {
entry:
  %far = add i64 %i, 16
  %exists = icmp slt i64 %far, %count
  br i1 %exists, label %object, label %done
object:
  %far.item = call ptr @PyList_GetItem(ptr %list, i64 %far)
  call void @llvm.prefetch.p0(ptr %far.item, i32 0, i32 3, i32 1)
  %near = add i64 %i, 8
  %item = call ptr @PyList_GetItem(ptr %list, i64 %near)
  %known = call i1 @is.known(ptr %item, ptr %type.a, ptr %type.b)
  br i1 %known, label %tensor, label %done
tensor:
  %line.0.at = getelementptr ptr, ptr %item, i64 2
  %line.0 = load ptr, ptr %line.0.at
  %line.1 = getelementptr i8, ptr %line.0, i64 64
  %line.2 = getelementptr i8, ptr %line.0, i64 128
  call void @llvm.prefetch.p0(ptr %line.0, i32 0, i32 3, i32 1)
  call void @llvm.prefetch.p0(ptr %line.1, i32 0, i32 3, i32 1)
  call void @llvm.prefetch.p0(ptr %line.2, i32 0, i32 3, i32 1)
  br label %done
done:
  ret void
}

define internal i64 @word(ptr %base, i64 %index) #0 {
  %at = getelementptr i64, ptr %base, i64 %index
  %word = load i64, ptr %at
  ret i64 %word
}

; Writes `count` addresses, and at most `room` words of layouts. Returns the number of words, or
; -1 if they do not fit, or if an item is of another type, has a dispatch key that is not among
; `keys`, or reaches past its storage.
define i64 @survey(ptr %list, i64 %count, ptr %torch.at, i64 %keys, ptr %addresses,
                   i64 %room) #0 {
entry:
  %tensor.at = alloca %DLTensor
  %torch = load %Torch, ptr %torch.at
  %export = extractvalue %Torch %torch, 0
  %type.a = extractvalue %Torch %torch, 1
  %type.b = extractvalue %Torch %torch, 2
  %impl.word = extractvalue %Torch %torch, 3
  %keys.word = extractvalue %Torch %torch, 4
  %storage.word = extractvalue %Torch %torch, 5
  %data.word = extractvalue %Torch %torch, 6
  %size.word = extractvalue %Torch %torch, 7
  %layouts = getelementptr ptr, ptr %addresses, i64 %count
  br label %next
next:
  %i = phi i64 [ 0, %entry ], [ %i.next, %bounds ]
  %used = phi i64 [ 0, %entry ], [ %used.next, %bounds ]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %fetch, label %done
fetch:
  call void @foresee(ptr %list, i64 %count, i64 %i, ptr %type.a, ptr %type.b)
  %item = call ptr @PyList_GetItem(ptr %list, i64 %i)
  %known = call i1 @is.known(ptr %item, ptr %type.a, ptr %type.b)
  br i1 %known, label %judge, label %refuse
judge:
  %impl.number = call i64 @word(ptr %item, i64 %impl.word)
  %impl = inttoptr i64 %impl.number to ptr
  %own = call i64 @word(ptr %impl, i64 %keys.word)
  %joined = or i64 %own, %keys
  %plain = icmp eq i64 %joined, %keys
  %storage.number = call i64 @word(ptr %impl, i64 %storage.word)
  %stored = icmp ne i64 %storage.number, 0
  %sound = and i1 %plain, %stored
  br i1 %sound, label %read, label %refuse
read:
  %status = call i32 %export(ptr %item, ptr %tensor.at)
  %exported = icmp eq i32 %status, 0
  br i1 %exported, label %measure, label %refuse
measure:
  %tensor = load %DLTensor, ptr %tensor.at
  %rank.32 = extractvalue %DLTensor %tensor, 2
  %rank = zext i32 %rank.32 to i64
  %pairs = add i64 %rank, 1
  %words = mul i64 %pairs, 2
  %used.next = add i64 %used, %words
  %fits = icmp sle i64 %used.next, %room
  br i1 %fits, label %write, label %refuse
write:
  %data = extractvalue %DLTensor %tensor, 0
  %offset = extractvalue %DLTensor %tensor, 6
  %address = getelementptr i8, ptr %data, i64 %offset
  %address.at = getelementptr ptr, ptr %addresses, i64 %i
  store ptr %address, ptr %address.at
  %head.from = getelementptr %DLTensor, ptr %tensor.at, i64 0, i32 1
  %head = load [2 x i64], ptr %head.from
  %head.at = getelementptr i64, ptr %layouts, i64 %used
  store [2 x i64] %head, ptr %head.at
  %shape = extractvalue %DLTensor %tensor, 4
  %strides = extractvalue %DLTensor %tensor, 5
  %i.next = add i64 %i, 1
  br label %axes
axes:
  %axis = phi i64 [ 0, %write ], [ %axis.next, %copy ]
  %last = phi i64 [ 0, %write ], [ %last.next, %copy ]
  %empty = phi i1 [ false, %write ], [ %empty.next, %copy ]
  %axes.more = icmp slt i64 %axis, %rank
  br i1 %axes.more, label %copy, label %bounds
copy:
  %axis.next = add i64 %axis, 1
  %length.from = getelementptr i64, ptr %shape, i64 %axis
  %length = load i64, ptr %length.from
  %length.at = getelementptr [2 x i64], ptr %head.at, i64 %axis.next, i64 0
  store i64 %length, ptr %length.at
  %stride.from = getelementptr i64, ptr %strides, i64 %axis
  %stride = load i64, ptr %stride.from
  %stride.at = getelementptr [2 x i64], ptr %head.at, i64 %axis.next, i64 1
  store i64 %stride, ptr %stride.at
  %steps = sub i64 %length, 1
  %span = mul i64 %steps, %stride
  %last.next = add i64 %last, %span
  %none = icmp eq i64 %length, 0
  %empty.next = or i1 %empty, %none
  br label %axes
bounds:
  %storage = inttoptr i64 %storage.number to ptr
  %base = call i64 @word(ptr %storage, i64 %data.word)
  %size = call i64 @word(ptr %storage, i64 %size.word)
  %dtype.at = getelementptr %DLTensor, ptr %tensor.at, i64 0, i32 3
  %bits.at = getelementptr i8, ptr %dtype.at, i64 1
  %bits.8 = load i8, ptr %bits.at
  %bits = zext i8 %bits.8 to i64
  %itemsize = lshr i64 %bits, 3
  %elements = add i64 %last, 1
  %bytes = mul i64 %elements, %itemsize
  %start = ptrtoint ptr %address to i64
  %skipped = sub i64 %start, %base
  %needed = add i64 %skipped, %bytes
  %inside = icmp ule i64 %needed, %size
  %allocated = icmp ne i64 %base, 0
  %live = and i1 %inside, %allocated
  %usable = or i1 %live, %empty
  br i1 %usable, label %next, label %refuse
refuse:
  call void @PyErr_Clear()
  ret i64 -1
done:
  ret i64 %used
}

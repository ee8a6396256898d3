; Reads the address and layout of each tensor in a Python list, through DLPack's C exchange
; interface. The caller holds the GIL.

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

; Writes `count` addresses, and at most `room` words of layouts. Returns the number of words, or
; -1 if they do not fit, an item is not of the two given types, or `export` refuses it.
define i64 @survey(ptr %list, i64 %count, ptr %export, ptr %type.a, ptr %type.b,
                   ptr %addresses, ptr %layouts, i64 %room) #0 {
entry:
  %tensor.at = alloca %DLTensor
  br label %next
next:
  %i = phi i64 [ 0, %entry ], [ %i.next, %axes ]
  %used = phi i64 [ 0, %entry ], [ %used.next, %axes ]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %fetch, label %done
fetch:
  call void @foresee(ptr %list, i64 %count, i64 %i, ptr %type.a, ptr %type.b)
  %item = call ptr @PyList_GetItem(ptr %list, i64 %i)
  %known = call i1 @is.known(ptr %item, ptr %type.a, ptr %type.b)
  br i1 %known, label %read, label %refuse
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
  %axes.more = icmp slt i64 %axis, %rank
  br i1 %axes.more, label %copy, label %next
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
  br label %axes
refuse:
  call void @PyErr_Clear()
  ret i64 -1
done:
  ret i64 %used
}

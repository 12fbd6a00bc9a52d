; The part of the plug-in that cannot be Python. JAX aborts if a getter or a destructor fails, calls them while an
; exception unwinds and after Python has gone, and calls several for each array of each call.

%Handle = type { ptr, i64, i64, ptr }  ; Its answers, whether it is deleted, its references, and the next released one.

@released = global ptr null
@dispatch = global ptr null     ; The Python function behind the other entries of the table.
@cancelled = global ptr null    ; The answers of the error for a call that Python left by an exception.
@main_thread = global i64 0
@interrupted = global i8 0
@two_numbers = constant [3 x i8] c"KK\00"

declare ptr @PyMem_RawCalloc(i64, i64)
declare void @PyMem_RawFree(ptr)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i64 @PyThread_get_thread_ident()
declare ptr @PyOS_setsig(i32, ptr)
declare i32 @Py_MakePendingCalls()
declare i32 @Py_AddPendingCall(ptr, ptr)
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare void @PyErr_Restore(ptr, ptr, ptr)
declare void @PyErr_NormalizeException(ptr, ptr, ptr)
declare ptr @PyObject_Type(ptr)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare i64 @PyLong_AsUnsignedLongLong(ptr)
declare void @Py_DecRef(ptr)
declare i32 @raise(i32)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

; Handles. Arguments have theirs at byte 16, and the answer goes at byte 24.

define ptr @new_handle(ptr %answers) {
  %handle = call ptr @PyMem_RawCalloc(i64 1, i64 32)
  store ptr %answers, ptr %handle
  %references = getelementptr %Handle, ptr %handle, i64 0, i32 2
  store i64 1, ptr %references
  ret ptr %handle
}

define void @new_handles(ptr %answers, ptr %handles, i64 %count) {
start:
  br label %test
test:
  %i = phi i64 [0, %start], [%next, %body]
  %more = icmp ult i64 %i, %count
  br i1 %more, label %body, label %end
body:
  %from = getelementptr ptr, ptr %answers, i64 %i
  %to = getelementptr ptr, ptr %handles, i64 %i
  %own = load ptr, ptr %from
  %handle = call ptr @new_handle(ptr %own)
  store ptr %handle, ptr %to
  %next = add i64 %i, 1
  br label %test
end:
  ret void
}

define ptr @handle_in(ptr %arguments) {
  %place = getelementptr i8, ptr %arguments, i64 16
  %handle = load ptr, ptr %place
  ret ptr %handle
}

define ptr @answer_with(ptr %arguments, ptr %bytes, i64 %size) {
  %place = getelementptr i8, ptr %arguments, i64 24
  call void @llvm.memcpy.p0.p0.i64(ptr %place, ptr %bytes, i64 %size, i1 false)
  ret ptr null
}

define ptr @get(ptr %arguments, i64 %offset, i64 %size) {
  %handle = call ptr @handle_in(ptr %arguments)
  %answers = load ptr, ptr %handle
  %answer = getelementptr i8, ptr %answers, i64 %offset
  %none = call ptr @answer_with(ptr %arguments, ptr %answer, i64 %size)
  ret ptr %none
}

define ptr @is_deleted(ptr %arguments) {
  %handle = call ptr @handle_in(ptr %arguments)
  %flag = getelementptr %Handle, ptr %handle, i64 0, i32 1
  %none = call ptr @answer_with(ptr %arguments, ptr %flag, i64 1)
  ret ptr %none
}

define ptr @retain(ptr %arguments) {
  %handle = call ptr @handle_in(ptr %arguments)
  %references = getelementptr %Handle, ptr %handle, i64 0, i32 2
  atomicrmw add ptr %references, i64 1 seq_cst
  %place = getelementptr i8, ptr %arguments, i64 24
  store ptr %handle, ptr %place
  ret ptr null
}

define ptr @release(ptr %arguments) {
start:
  %handle = call ptr @handle_in(ptr %arguments)
  %absent = icmp eq ptr %handle, null
  br i1 %absent, label %end, label %count
count:
  %references = getelementptr %Handle, ptr %handle, i64 0, i32 2
  %before = atomicrmw sub ptr %references, i64 1 seq_cst
  %was_last = icmp eq i64 %before, 1
  br i1 %was_last, label %push, label %end
push:
  %top = load atomic ptr, ptr @released seq_cst, align 8
  %link = getelementptr %Handle, ptr %handle, i64 0, i32 3
  store ptr %top, ptr %link
  %outcome = cmpxchg ptr @released, ptr %top, ptr %handle seq_cst seq_cst
  %pushed = extractvalue { ptr, i1 } %outcome, 1
  br i1 %pushed, label %end, label %push
end:
  ret ptr null
}

; Frees released handles, lists them and counts them. One thread at a time calls this.
define i64 @collect(ptr %handles, i64 %room) {
start:
  br label %test
test:
  %count = phi i64 [0, %start], [%count, %pop], [%more, %popped]
  %top = load atomic ptr, ptr @released seq_cst, align 8
  %is_empty = icmp eq ptr %top, null
  %is_full = icmp eq i64 %count, %room
  %is_over = or i1 %is_empty, %is_full
  br i1 %is_over, label %end, label %pop
pop:
  %link = getelementptr %Handle, ptr %top, i64 0, i32 3
  %below = load ptr, ptr %link
  %outcome = cmpxchg ptr @released, ptr %top, ptr %below seq_cst seq_cst
  %won = extractvalue { ptr, i1 } %outcome, 1
  br i1 %won, label %popped, label %test
popped:
  %place = getelementptr ptr, ptr %handles, i64 %count
  store ptr %top, ptr %place
  call void @PyMem_RawFree(ptr %top)
  %more = add i64 %count, 1
  br label %test
end:
  ret i64 %count
}

define ptr @nothing(ptr %arguments) {
  ret ptr null
}

; Calls into Python. Whatever interrupts one is raised once Python runs outside the plug-in again.

define i32 @raise_now(ptr %exception) {
  %type = call ptr @PyObject_Type(ptr %exception)
  call void @PyErr_Restore(ptr %type, ptr %exception, ptr null)
  ret i32 -1
}

; Clears the exception that is set, if any, and keeps it in %kept.
define void @keep_exception(ptr %kept) {
start:
  %type = alloca ptr
  %value = alloca ptr
  %traceback = alloca ptr
  call void @PyErr_Fetch(ptr %type, ptr %value, ptr %traceback)
  %class = load ptr, ptr %type
  %is_clear = icmp eq ptr %class, null
  br i1 %is_clear, label %end, label %keep
keep:
  call void @PyErr_NormalizeException(ptr %type, ptr %value, ptr %traceback)
  %exception = load ptr, ptr %value
  store ptr %exception, ptr %kept
  %frames = load ptr, ptr %traceback
  call void @Py_DecRef(ptr %frames)
  br label %end
end:
  ret void
}

define void @note_interrupt(i32 %signal) {
  store volatile i8 1, ptr @interrupted
  ret void
}

; With %is_brief, Ctrl-C (signal 2) waits for the end of the call.
define ptr @call_python(ptr %arguments, i64 %number, i1 %is_brief) {
start:
  %type = alloca ptr
  %value = alloca ptr
  %traceback = alloca ptr
  %kept = alloca ptr
  store ptr null, ptr %kept
  %state = call i32 @PyGILState_Ensure()
  call void @PyErr_Fetch(ptr %type, ptr %value, ptr %traceback)
  %thread = call i64 @PyThread_get_thread_ident()
  %main = load i64, ptr @main_thread
  %is_main = icmp eq i64 %thread, %main
  %holds_off = and i1 %is_main, %is_brief
  br i1 %holds_off, label %hold_off, label %call
hold_off:
  %replaced = call ptr @PyOS_setsig(i32 2, ptr @note_interrupt)
  call i32 @Py_MakePendingCalls()
  call void @keep_exception(ptr %kept)
  br label %call
call:
  %handler = phi ptr [null, %start], [%replaced, %hold_off]
  %function = load ptr, ptr @dispatch
  %result = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %function, ptr @two_numbers, i64 %number, ptr %arguments)
  %has_raised = icmp eq ptr %result, null
  br i1 %has_raised, label %raised, label %returned
raised:
  call void @keep_exception(ptr %kept)
  %answers = load ptr, ptr @cancelled
  %cancellation = call ptr @new_handle(ptr %answers)
  br label %called
returned:
  %address = call i64 @PyLong_AsUnsignedLongLong(ptr %result)
  %verdict = inttoptr i64 %address to ptr
  call void @Py_DecRef(ptr %result)
  br label %called
called:
  %error = phi ptr [%cancellation, %raised], [%verdict, %returned]
  br i1 %holds_off, label %let_in, label %settle
let_in:
  call ptr @PyOS_setsig(i32 2, ptr %handler)
  %noted = atomicrmw xchg ptr @interrupted, i8 0 seq_cst
  %was_interrupted = icmp ne i8 %noted, 0
  br i1 %was_interrupted, label %signal, label %settle
signal:
  call i32 @raise(i32 2)
  br label %settle
settle:
  %exception = load ptr, ptr %kept
  %has_exception = icmp ne ptr %exception, null
  %is_owed = and i1 %has_exception, %is_main
  br i1 %is_owed, label %owe, label %end
owe:
  call i32 @Py_AddPendingCall(ptr @raise_now, ptr %exception)
  br label %end
end:
  %old_type = load ptr, ptr %type
  %old_value = load ptr, ptr %value
  %old_traceback = load ptr, ptr %traceback
  call void @PyErr_Restore(ptr %old_type, ptr %old_value, ptr %old_traceback)
  call void @PyGILState_Release(i32 %state)
  ret ptr %error
}

; Newer versions of JAX delete each array that they have donated, which is deleted already.
define ptr @delete(ptr %arguments, i64 %number) {
start:
  %handle = call ptr @handle_in(ptr %arguments)
  %place = getelementptr %Handle, ptr %handle, i64 0, i32 1
  %flag = load i64, ptr %place
  %is_live = icmp eq i64 %flag, 0
  br i1 %is_live, label %call, label %end
call:
  call ptr @call_python(ptr %arguments, i64 %number, i1 true)
  br label %end
end:
  ret ptr null
}
